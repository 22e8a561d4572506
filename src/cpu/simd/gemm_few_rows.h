// Products of a few rows, as in decoding one token. Each word of B is used about once, so packing B would be most of
// the work. These loops read it where it lies, and add each sum's terms in the order of the tile, so a row has the same
// bits alone and in a batch.
#pragma once

#include "gemm_pack.h"
#include "gemm_tile.h"

namespace mantissa::detail::cpu::MANTISSA_SIMD {

constexpr int few_rows = 4;

/// sums [rows, columns] = a b, for one pass over the depth.
template <class S, bool pairs>
struct FewRows {
  using P = Packet<S>;

  const S* a;
  int64_t a_stride, a_step;
  Operand<S, pairs> b;
  int64_t depth, columns;
  S* sums;  // its rows have room for a whole number of pairs of vectors
  int64_t sums_stride;

  void run(int64_t rows) const {
    if (!b.runs_along_depth()) return add_rows_of_b(rows);
    rows == 1 ? take_columns_of_b<1>(rows) : rows == 2 ? take_columns_of_b<2>(rows) : take_columns_of_b<few_rows>(rows);
  }

 private:
  MANTISSA_SHARED P word_of_a(int64_t row, int64_t k) const {
    return Eigen::internal::pset1<P>(load_unaligned<S>(a + row * a_stride + k * a_step));
  }

  /// For a B whose rows lie along memory. A few of them at a time are added to the sums, which stay in the cache.
  void add_rows_of_b(int64_t rows) const {
    constexpr int together = 4;
    constexpr int64_t longest = Operand<S, pairs>::longest_strip;
    alignas(64) S buffers[together][longest];
    std::memset(sums, 0, rows * sums_stride * sizeof(S));
    auto add = [&]<int count>(int64_t k) {
      for (int64_t first = 0; first < columns; first += longest) {
        const int64_t length = smaller(longest, columns - first);
        const S* strips[count];
        for (int i = 0; i < count; ++i) strips[i] = static_cast<const S*>(b.strip(k + i, first, length, buffers[i]));
        for (int64_t row = 0; row < rows; ++row) {
          P words[count];
          for (int i = 0; i < count; ++i) words[i] = word_of_a(row, k + i);
          S* to = sums + row * sums_stride + first;
          for (int64_t j = 0; j < length; j += lanes<S>) {
            P sum = load_unaligned<P>(to + j);
#pragma GCC unroll 4
            for (int i = 0; i < count; ++i) sum = multiply_add<pairs>(words[i], load_unaligned<P>(strips[i] + j), sum);
            store_unaligned(to + j, sum);
          }
        }
      }
    };
    int64_t k = 0;
    for (; k + together <= depth; k += together) add.template operator()<together>(k);
    for (; k < depth; ++k) add.template operator()<1>(k);
  }

  /// For a B whose columns lie along memory, as those of a linear layer do. Squares of it are transposed in registers.
  /// Two vectors of columns take turns, so that neither waits for its own last sum.
  template <int most_rows>
  [[gnu::flatten]] void take_columns_of_b(int64_t rows) const {
    constexpr int side = lanes<S>;
    constexpr int64_t longest = 128;
    alignas(64) S buffers[2 * side][longest];
    for (int64_t j = 0; j < columns; j += 2 * side) {
      P totals[most_rows][2] = {};
      auto add = [&](int half, int64_t k, P values) {
#pragma GCC unroll 4
        for (int row = 0; row < most_rows; ++row) {
          totals[row][half] =
              multiply_add<pairs>(word_of_a(smaller<int64_t>(row, rows - 1), k), values, totals[row][half]);
        }
      };
      const int64_t done = j + 2 * side <= columns ? add_bf16_in_place(j, add) : 0;
      for (int64_t first = done; first < depth; first += longest) {
        const int64_t length = smaller(longest, depth - first);
        const S* strips[2 * side];
        for (int c = 0; c < 2 * side; ++c) {  // lanes past the end repeat a column: their sums are never used
          if (j + c + 2 * side < columns) b.prefetch_strip(j + c + 2 * side, first, length);
          strips[c] = j + c < columns ? static_cast<const S*>(b.strip(j + c, first, length, buffers[c])) : strips[0];
        }
        auto add_squares = [&](int64_t k, int64_t count) {
#pragma GCC unroll 2
          for (int half = 0; half < 2; ++half) {
            Eigen::internal::PacketBlock<P, side> square;
#pragma GCC unroll 16
            for (int c = 0; c < side; ++c) square.packet[c] = load_unaligned<P>(strips[half * side + c] + k);
            Eigen::internal::ptranspose(square);
#pragma GCC unroll 16
            for (int i = 0; i < count; ++i) add(half, first + k + i, square.packet[i]);
          }
        };
        int64_t k = 0;
        for (; k + side <= length; k += side) add_squares(k, side);
        if (k < length) add_squares(k, length - k);
      }
      for (int row = 0; row < most_rows && row < rows; ++row)
        store_unaligned(sums + row * sums_stride + j, totals[row]);
    }
  }

  /// The same for bf16 weights, two of which are transposed as one word and only then widened. That keeps up with
  /// memory. Returns the depth that it has covered.
  template <class Add>
  int64_t add_bf16_in_place(int64_t j, const Add& add) const {
    int64_t k = 0;
    if constexpr (!pairs && std::is_same_v<S, float>) {
      constexpr int side = lanes<S>;
      const int64_t apart = 2 * b.line_stride;
      for (; b.dtype == DType::bf16 && b.depth_stride == 1 && k + 2 * side <= depth; k += 2 * side) {
#pragma GCC unroll 2
        for (int half = 0; half < 2; ++half) {
          const char* from = b.data + (j + half * side) * apart + 2 * k;
          Eigen::internal::PacketBlock<P, side> square;
#pragma GCC unroll 16
          for (int c = 0; c < side; ++c, from += apart) {
            prefetch(from, 1, 2 * side * apart);
            square.packet[c] = load_unaligned<P>(from);
          }
          Eigen::internal::ptranspose(square);
#pragma GCC unroll 16
          for (int i = 0; i < side; ++i) {
            const auto words = bit_cast<Native<std::uint32_t>>(square.packet[i]);
            add(half, k + 2 * i, bit_cast<P>(words << 16));
            add(half, k + 2 * i + 1, bit_cast<P>(words & 0xffff0000U));
          }
        }
      }
    }
    return k;
  }
};

}  // namespace mantissa::detail::cpu::MANTISSA_SIMD
