#include "png.h"

#include <zlib.h>

namespace support {
namespace {

std::string big_endian(std::uint64_t value) {
  return {static_cast<char>(value >> 24), static_cast<char>(value >> 16), static_cast<char>(value >> 8),
          static_cast<char>(value)};
}

std::string png_chunk(const std::string& type, const std::string& data) {
  const std::string body = type + data;
  return big_endian(data.size()) + body +
         big_endian(crc32_z(0, reinterpret_cast<const Bytef*>(body.data()), body.size()));
}

}  // namespace

std::string encode_png(const mantissa::Tensor& picture) {
  const auto rows = mantissa::pad(picture, {1, 0}).to_vector<std::uint8_t>();  // a 0 before each means no filter
  uLongf size = compressBound(rows.size());
  std::string packed(size, '\0');
  if (compress(reinterpret_cast<Bytef*>(packed.data()), &size, rows.data(), rows.size()) != Z_OK)
    throw std::bad_alloc();
  const std::string eight_bit_grey{8, 0, 0, 0, 0};
  return "\x89PNG\r\n\x1a\n" +
         png_chunk("IHDR", big_endian(picture.size(1)) + big_endian(picture.size(0)) + eight_bit_grey) +
         png_chunk("IDAT", packed.substr(0, size)) + png_chunk("IEND", "");
}

}  // namespace support
