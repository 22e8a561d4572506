// Small matrices that a kernel keeps in the cache, and their products, which need no packing.
#pragma once

#include "gemm_pack.h"
#include "gemm_tile.h"
#include "transpose.h"

namespace mantissa::detail::cpu::MANTISSA_SIMD {

/// A matrix of the compute type in working memory, whose rows are whole vectors.
template <class S>
class Sheet {
 public:
  Sheet(int64_t rows, int64_t columns) : rows_(rows), columns_(columns) {}

  S* operator[](int64_t row) const { return scratch_.as<S>() + row * pitch_; }
  Matrix matrix() const { return {scratch_.as<S>(), dtype_of<S>, pitch_}; }
  void clear() const { std::memset(scratch_.as<S>(), 0, rows_ * pitch_ * sizeof(S)); }

  /// Fills `count` rows from `first` on with those of a matrix of any dtype and strides, and pads them with zeros.
  void load(int64_t first, int64_t count, const Matrix& from) const {
    for (int64_t i = 0; i < count; ++i) {
      prefetch_row(from, i);
      if (columns_ % lanes<S> != 0) Vec<S>(0.0).store((*this)[first + i] + columns_ / lanes<S> * lanes<S>);
      load_run(from.dtype, from.from(i, 0).data, from.column_stride, columns_, (*this)[first + i]);
    }
  }
  void store(int64_t first, int64_t count, const Matrix& to) const {
    for (int64_t i = 0; i < count; ++i) {
      prefetch_row(to, i);
      store_run(to.dtype, to.from(i, 0).bytes(), 1, columns_, (*this)[first + i]);
    }
  }

  /// Becomes the transpose of the corner [rows, columns] of another sheet.
  void load_transposed(const Sheet& from, int64_t rows, int64_t columns) const {
    for (int64_t j = 0; rows % lanes<S> != 0 && j < columns; ++j)
      Vec<S>(0.0).store((*this)[j] + rows / lanes<S> * lanes<S>);
    transpose<S>(matrix(), from.matrix(), rows, columns);
  }

  void round_to_tf32(int64_t first, int64_t count) const {
    Operand<S, false>::round_to_tf32((*this)[first], count * pitch_);
  }

  /// Sets the corner [m, n] to a [m, k] b [k, n] scale, or adds that to it. `a` is a sheet's matrix, or its transpose.
  void multiply(int64_t m, int64_t n, int64_t k, const Matrix& a, const Sheet& b, S scale, bool adds = false) const {
    constexpr int64_t pass = 128;  // of the depth, which keeps the operands near the L1 cache
    for (int64_t done = 0; done == 0 || done < k; done += pass) {
      for (int64_t i = 0; i < m; i += tile_rows) {
        for (int64_t j = 0; j < n; j += tile_columns<S>) {
          S* out = (*this)[i] + j;
          const Tile<S> tile{.depth = smaller(pass, k - done),
                             .a = static_cast<const S*>(a.data) + i * a.row_stride + done * a.column_stride,
                             .a_stride = a.row_stride,
                             .a_step = a.column_stride,
                             .b = b[done] + j,
                             .b_stride = b.pitch_,
                             .scale = scale,
                             .add = adds || done > 0 ? out : nullptr,
                             .add_stride = pitch_,
                             .out = out,
                             .out_stride = pitch_};
          VectorTiles<S, false>::multiply(tile, smaller<int64_t>(tile_rows, m - i),
                                          ceil_div(smaller(tile_columns<S>, n - j), lanes<S>));
        }
      }
    }
  }

 private:
  /// The rows of one head are short and far apart, so the hardware does not see them coming.
  MANTISSA_SHARED void prefetch_row(const Matrix& rows, int64_t now) const {
    const int64_t size = size_of(rows.dtype);
    prefetch(rows.data, smaller<int64_t>(columns_ * size, 512), (now + 8) * rows.row_stride * size);
  }

  int64_t rows_, columns_;
  int64_t pitch_ = round_up(columns_, lanes<S>) | lanes<S>;  // an odd number of vectors spreads over the cache
  Scratch scratch_{rows_ * pitch_ * sizeof(S)};
};

}  // namespace mantissa::detail::cpu::MANTISSA_SIMD
