// A small DEFLATE decoder (RFC 1951), so that the samples need no zlib.
#include "gzip.h"

#include <algorithm>
#include <array>
#include <span>
#include <stdexcept>

namespace support {
namespace {

[[noreturn]] void damaged() { throw std::runtime_error("the compressed data is damaged"); }

/// Reads bits from the low end of each byte first.
class Bits {
 public:
  explicit Bits(const Bytes& bytes) : bytes_(bytes) {}

  /// The next `count` bits, up to 16, with zeros past the end.
  unsigned peek(int count) const {
    unsigned window = 0;
    for (std::size_t i = 0; i < 3 && position_ / 8 + i < bytes_.size(); ++i)
      window |= bytes_[position_ / 8 + i] << 8 * i;
    return window >> position_ % 8 & ((1U << count) - 1);
  }
  void skip(std::size_t count) {
    position_ += count;
    if (position_ > 8 * bytes_.size()) throw std::runtime_error("the file is cut short");
  }
  unsigned take(int count) {
    const unsigned value = peek(count);
    skip(count);
    return value;
  }
  unsigned take_word() {
    const unsigned low = take(16);
    return low | take(16) << 16;
  }
  void skip_to_byte() { skip(-position_ % 8); }
  bool at_end() const { return position_ == 8 * bytes_.size(); }

 private:
  const Bytes& bytes_;
  std::size_t position_ = 0;
};

/// A canonical Huffman code, as a table from the next bits to a symbol and its length.
class Code {
 public:
  explicit Code(std::span<const std::uint8_t> lengths) : longest_(std::ranges::max(lengths)), table_(1U << longest_) {
    unsigned code = 0;
    for (int length = 1; length <= longest_; ++length, code *= 2) {
      for (std::size_t symbol = 0; symbol < lengths.size(); ++symbol) {
        if (lengths[symbol] != length) continue;
        if (code >> length != 0) damaged();
        unsigned reversed = 0;  // codes are sent from their high bit
        for (int bit = 0; bit < length; ++bit) reversed |= (code >> bit & 1) << (length - 1 - bit);
        for (unsigned i = reversed; i < table_.size(); i += 1U << length) table_[i] = symbol << 4 | length;
        ++code;
      }
    }
  }

  unsigned read(Bits& bits) const {
    const unsigned entry = table_[bits.peek(longest_)];
    if (entry == 0) damaged();
    bits.skip(entry & 15);
    return entry >> 4;
  }

 private:
  int longest_;
  std::vector<std::uint16_t> table_;
};

/// The codes of a block: one for literals and lengths, and one for distances.
std::pair<Code, Code> read_codes(Bits& bits, bool fixed) {
  Bytes lengths;
  std::size_t literals = 288;
  if (fixed) {
    for (int s = 0; s < 288 + 30; ++s) lengths.push_back(s < 144 ? 8 : s < 256 ? 9 : s < 280 ? 7 : s < 288 ? 8 : 5);
  } else {  // the lengths come in a Huffman code of their own, with runs
    literals = 257 + bits.take(5);
    const std::size_t total = literals + 1 + bits.take(5);
    constexpr int order[] = {16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15};
    std::array<std::uint8_t, 19> header{};
    for (unsigned i = 0, count = 4 + bits.take(4); i < count; ++i) header[order[i]] = bits.take(3);
    const Code code(header);
    while (lengths.size() < total) {
      const unsigned symbol = code.read(bits);
      if (symbol == 16 && lengths.empty()) damaged();
      const std::uint8_t length = symbol < 16 ? symbol : symbol == 16 ? lengths.back() : 0;
      const unsigned run = symbol < 16 ? 1 : symbol < 18 ? 3 + bits.take(symbol == 16 ? 2 : 3) : 11 + bits.take(7);
      lengths.insert(lengths.end(), run, length);
    }
    if (lengths.size() != total) damaged();
  }
  return {Code(std::span(lengths).first(literals)), Code(std::span(lengths).subspan(literals))};
}

/// Lengths and distances come in groups of 2^`group` symbols, and each later group has one more extra bit.
unsigned read_number(Bits& bits, unsigned symbol, int group) {
  const int extra = static_cast<int>(symbol >> group) - 1;
  return extra <= 0 ? symbol : ((symbol % (1U << group) + (1U << group)) << extra) + bits.take(extra);
}

void inflate(Bits& bits, Bytes& out, std::size_t limit) {
  for (bool last = false; !last;) {
    last = bits.take(1) != 0;
    const unsigned type = bits.take(2);
    if (type == 3) damaged();
    if (type == 0) {
      bits.skip_to_byte();
      const unsigned count = bits.take(16);
      if ((count ^ bits.take(16)) != 0xffff) damaged();
      for (unsigned i = 0; i < count; ++i) out.push_back(bits.take(8));
      continue;
    }
    const auto [literals, distances] = read_codes(bits, type == 1);
    for (unsigned symbol = literals.read(bits); symbol != 256; symbol = literals.read(bits)) {
      if (symbol < 256) {
        out.push_back(symbol);
        continue;
      }
      const unsigned length = symbol == 285 ? 258 : 3 + read_number(bits, symbol - 257, 2);
      const unsigned distance = 1 + read_number(bits, distances.read(bits), 1);
      if (symbol > 285 || distance > out.size()) damaged();
      if (out.size() > limit) throw std::runtime_error("it unpacks to more than " + std::to_string(limit) + " bytes");
      for (unsigned i = 0; i < length; ++i) out.push_back(out[out.size() - distance]);
    }
  }
}

std::uint32_t crc32(std::span<const std::uint8_t> bytes) {
  std::array<std::uint32_t, 256> table{};
  for (std::uint32_t i = 0; i < table.size(); ++i) {
    table[i] = i;
    for (int bit = 0; bit < 8; ++bit) table[i] = table[i] >> 1 ^ (table[i] & 1 ? 0xEDB88320 : 0);
  }
  std::uint32_t crc = ~0U;
  for (const std::uint8_t byte : bytes) crc = crc >> 8 ^ table[(crc ^ byte) & 255];
  return ~crc;
}

}  // namespace

bool is_gzip(const Bytes& file) { return file.size() >= 2 && file[0] == 0x1f && file[1] == 0x8b; }

Bytes gunzip(const Bytes& file, std::size_t limit) {
  Bytes out;
  Bits bits(file);
  do {  // a file may be several members, one after another
    if (bits.take(16) != 0x8b1f || bits.take(8) != 8) damaged();
    const unsigned flags = bits.take(8);
    bits.skip(48);
    if (flags & 4) bits.skip(std::size_t{8} * bits.take(16));
    for (const unsigned text : {8, 16}) {  // a name, and a comment
      while (flags & text && bits.take(8) != 0) continue;
    }
    if (flags & 2) bits.skip(16);

    const std::size_t start = out.size();
    inflate(bits, out, limit);
    bits.skip_to_byte();
    if (bits.take_word() != crc32(std::span(out).subspan(start))) damaged();
    if (bits.take_word() != static_cast<std::uint32_t>(out.size() - start)) damaged();
  } while (!bits.at_end());
  return out;
}

}  // namespace support
