// Packing: copies a block of an operand, of any dtype and strides, into the words and the order that the tile reads.
#pragma once

#include "gemm.h"
#include "narrow.h"
#include "stream.h"

namespace mantissa::detail::cpu::MANTISSA_SIMD {

/// An operand as lines (the rows of A, or the columns of B) that each run along the depth of the product.
template <class S, bool pairs>
struct Operand {
  static constexpr int64_t per_word = pairs ? 2 : 1;
  static constexpr int64_t longest_strip = 256;

  const char* data;
  DType dtype;
  int64_t line_stride;
  int64_t depth_stride;
  int64_t depth;  // in elements
  bool tf32;

  const char* at(int64_t line, int64_t k) const {
    return data + (line * line_stride + k * depth_stride) * size_of(dtype);
  }

  /// The part from `line` and `word` on.
  Operand from(int64_t line, int64_t word) const {
    return {at(line, word * per_word), dtype, line_stride, depth_stride, depth - word * per_word, tf32};
  }

  bool runs_along_depth() const { return depth_stride == 1 || line_stride != 1; }

  /// Whether words can be made of the elements without converting them.
  bool is_native() const { return dtype == (pairs ? DType::bf16 : dtype_of<S>)&&!tf32; }

  /// Whether the lines already are rows of words.
  bool is_words() const {
    const bool whole_words =
        !pairs || (depth % 2 == 0 && line_stride % 2 == 0 && bit_cast<std::uintptr_t>(data) % 4 == 0);
    return depth_stride == 1 && is_native() && whole_words;
  }

  /// Words [first, first + count) of strip `index`, padded to whole vectors, in place or in `buffer`.
  /// A strip is a line, or one word of every line: whichever lies along memory.
  MANTISSA_SHARED const void* strip(int64_t index, int64_t first, int64_t count, S* buffer) const {
    const bool along = runs_along_depth();
    const char* start = along ? at(index, first * per_word) : at(first, index * per_word);
    const int64_t stride = along ? depth_stride : line_stride;
    if (!pairs && count % lanes<S> != 0 && stride == 1 && is_native()) {
      copy_padded(reinterpret_cast<const S*>(start), count, buffer, S{0});
      return buffer;
    }
    if (count % lanes<S> != 0) {
      Vec<S>(0.0).store(buffer + count / lanes<S> * lanes<S>);
    } else if (stride == 1 && is_native() && (!pairs || (along && 2 * (first + count) <= depth))) {
      return start;
    }
    if constexpr (!pairs) {
      load_run(dtype, start, stride, count, buffer);
      if (tf32) round_to_tf32(buffer, count);
    } else if (along) {
      const int64_t values = smaller(2 * count, depth - 2 * first);
      store_unaligned(buffer + count - 1, S{0});  // an odd depth ends with half a word
      copy_as_bf16(start, stride, values, buffer);
    } else {
      S staged[2][longest_strip / 2];
      auto row = [&](int k) -> const void* {
        const char* from = start + k * depth_stride * size_of(dtype);
        if (2 * index + k == depth) return nullptr;
        if (is_native()) return from;
        copy_as_bf16(from, 1, count, staged[k]);
        return staged[k];
      };
      interleave(static_cast<const char*>(row(0)), static_cast<const char*>(row(1)), count, buffer);
    }
    return buffer;
  }

  /// Strips that are far apart are too short for the hardware to see them coming.
  MANTISSA_SHARED void prefetch_strip(int64_t index, int64_t first, int64_t count) const {
    const bool along = runs_along_depth();
    if ((along ? line_stride : depth_stride) < 256) return;
    prefetch(along ? at(index, first * per_word) : at(first, index * per_word),
             count * (along ? per_word : 1) * size_of(dtype));
  }

  /// By way of float, which is exact.
  [[gnu::noinline]] void copy_as_bf16(const char* from, int64_t stride, int64_t count, void* to) const {
    if (is_native() && stride == 1) return void(std::memcpy(to, from, 2 * count));
    float values[2 * longest_strip];
    load_run(dtype, from, stride, count, values);
    store_run(DType::bf16, to, 1, count, values);
  }

  /// Makes words of the bf16 values at `low` and at `high`, or of those at `low` and zeros.
  MANTISSA_SHARED static void interleave(const char* low, const char* high, int64_t count, S* to) {
    int64_t i = 0;
    auto codes = [&](const char* row) {
      return zero_extend<DType::bf16>(load_unaligned<Codes<DType::bf16>>(row + 2 * i));
    };
    auto code = [&](const char* row) -> std::uint32_t { return load_unaligned<std::uint16_t>(row + 2 * i); };
    for (; high && i + lanes<S> <= count; i += lanes<S>)
      store_unaligned(to + i, codes(low) | shift_left(codes(high), 16));
    for (; i < count; ++i) store_unaligned(to + i, code(low) | (high ? code(high) << 16 : 0));
  }

  /// Keeps 10 bits of each float's mantissa, rounding to nearest with ties to even.
  static void round_to_tf32(S* values, int64_t count) {
    for (int64_t i = 0; i < count; i += lanes<S>) {
      const auto bits = load_unaligned<Native<std::uint32_t>>(values + i);
      store_unaligned(values + i,
                      (bits & 0x7fffffff) > 0x7f800000 ? bits : (bits + 0xfff + (bits >> 13 & 1)) & ~0x1fffU);
    }
  }

  /// Packs a block as `outer` rows of `inner` words, each vector of which goes to `place(outer index, inner index)`.
  template <class Place>
  void pack(bool inner_is_depth, int64_t outer, int64_t inner, const Place& place) const {
    if (inner_is_depth != runs_along_depth()) return pack_transposed(outer, inner, place);
    if (!pairs && is_native() && (inner_is_depth ? depth_stride : line_stride) == 1)
      return copy_rows(inner_is_depth ? line_stride : depth_stride, outer, inner, place);
    alignas(64) S buffer[longest_strip];
    for (int64_t o = 0; o < outer; ++o) {
      for (int64_t first = 0; first < inner; first += longest_strip) {
        const int64_t count = smaller(longest_strip, inner - first);
        if (o + 4 < outer) prefetch_strip(o + 4, first, count);
        const auto* words = static_cast<const char*>(strip(o, first, count, buffer));
        for (int64_t i = 0; i < count; i += lanes<S>) {
          store_unaligned(place(o, first + i), load_unaligned<Packet<S>>(words + i * sizeof(S)));
        }
      }
    }
  }

  /// For rows that need no conversion, and are `stride` apart.
  template <class Place>
  void copy_rows(int64_t stride, int64_t outer, int64_t inner, const Place& place) const {
    const S* row = reinterpret_cast<const S*>(data);
    for (int64_t o = 0; o < outer; ++o, row += stride) {
      int64_t i = 0;
      for (; i + lanes<S> <= inner; i += lanes<S>) {
        prefetch(row + i, 1, 4 * stride * sizeof(S));
        Vec<S>::load(row + i).store(place(o, i));
      }
      if (i < inner) Vec<S>::load_first(row + i, inner - i, 0).store(place(o, i));
    }
  }

  /// Takes as many strips as a vector has lanes, and transposes them in registers, one square at a time.
  template <class Place>
  [[gnu::flatten]] void pack_transposed(int64_t outer, int64_t inner, const Place& place) const {
    constexpr int side = lanes<S>;
    alignas(64) S buffers[side][longest_strip];
    for (int64_t i = 0; i < inner; i += side) {
      for (int64_t first = 0; first < outer; first += longest_strip) {
        const int64_t count = smaller(longest_strip, outer - first);
        const char* strips[side];
        for (int j = 0; j < side; ++j) {  // lanes past the end repeat a strip: their results are never stored
          const int64_t next = first + count < outer ? first + count : 0;
          if (i + j + side < inner)
            prefetch_strip(i + j + (next == 0 ? side : 0), next, smaller(longest_strip, outer - next));
          strips[j] = i + j < inner ? static_cast<const char*>(strip(i + j, first, count, buffers[j])) : strips[0];
        }
        for (int64_t o = 0; o < count; o += side) {
          Eigen::internal::PacketBlock<Packet<S>, side> square;
#pragma GCC unroll 16
          for (int j = 0; j < side; ++j) square.packet[j] = load_unaligned<Packet<S>>(strips[j] + o * sizeof(S));
          Eigen::internal::ptranspose(square);
#pragma GCC unroll 16
          for (int j = 0; j < side; ++j) {
            if (o + j < count) store_unaligned(place(first + o + j, i), square.packet[j]);
          }
        }
      }
    }
  }
};

constexpr int64_t deepest_pass_bytes = 4096;  // of one line of a block

/// How a product is cut along its depth, and how its operands are packed for the tiles.
template <class Tiles>
struct Packing {
  using S = typename Tiles::S;
  using Lines = Operand<S, Tiles::pairs>;
  static constexpr int64_t panel = Tiles::panel;

  explicit Packing(const Product& p) : a(lines_of(p, p.a)), b(lines_of(p, p.b.transposed())) {}

  /// The words that a pass of this depth takes in each line.
  static int64_t room(int64_t depth) { return round_up(depth, Tiles::step); }

  /// Packs `rows` rows of A, from a word of the depth on.
  void pack_a(int64_t word, int64_t rows, S* to, int64_t stride) const {
    const int64_t depth = smaller(pass, words - word);
    a.from(0, word).pack(true, rows, depth, [=](int64_t i, int64_t k) { return to + i * stride + k; });
    for (int64_t i = 0; depth < room(depth) && i < rows; ++i)
      std::memset(to + i * stride + depth, 0, (room(depth) - depth) * sizeof(S));
  }

  /// Packs columns of B as panels [room, panel].
  void pack_b(int64_t word, int64_t first, int64_t columns, S* to) const {
    const int64_t depth = smaller(pass, words - word), rows = room(depth);
    b.from(first, word).pack(false, depth, columns, [=](int64_t k, std::uint64_t c) {
      return to + (c / panel * rows + k) * panel + c % panel;
    });
    for (int64_t j = 0; depth < rows && j < columns; j += panel)
      std::memset(to + j * rows + depth * panel, 0, (rows - depth) * panel * sizeof(S));
  }

  /// Where those panels lie in a whole packed matrix, whose passes follow one another.
  int64_t offset_in(const PackedMatrix& whole, int64_t word, int64_t first) const {
    return word * round_up(whole.columns, panel) + (whole.first + first) * room(smaller(pass, words - word));
  }

  Lines a, b;
  int64_t words = ceil_div(a.depth, Lines::per_word);
  int64_t pass = pass_length(words);

 private:
  static Lines lines_of(const Product& p, const Matrix& rows) {
    return {static_cast<const char*>(rows.data), rows.dtype, rows.row_stride, rows.column_stride, p.k, p.tf32};
  }

  /// The depth is cut into equal passes of whole vectors.
  static int64_t pass_length(int64_t words) {
    constexpr auto deepest = static_cast<int64_t>(deepest_pass_bytes / sizeof(S));
    if (words <= deepest) return words + (words == 0);
    return room(round_up(ceil_div(words, ceil_div(words, deepest)), lanes<S>));
  }
};

}  // namespace mantissa::detail::cpu::MANTISSA_SIMD
