#include "transpose.h"

namespace mantissa::detail::cpu::MANTISSA_SIMD {
namespace {

/// The side of a piece that stays in the L1 cache.
constexpr int64_t piece = 64;

/// Writes whole vectors, so a row may spill into the next. The last squares of the rows go first, and what they spill
/// is overwritten.
template <class S>
[[gnu::flatten]] void transpose_squares(S* to, int64_t to_stride, const S* from, int64_t from_stride, int64_t rows,
                                        int64_t columns) {
  constexpr int side = lanes<S>;
  for (int64_t j = 0; j < columns; j += side) {
    for (int64_t i = round_up<int64_t>(rows, side) - side; i >= 0; i -= side) {
      Eigen::internal::PacketBlock<Packet<S>, side> square;
#pragma GCC unroll 16
      for (int k = 0; k < side; ++k) square.packet[k] = load_unaligned<Packet<S>>(from + (i + k) * from_stride + j);
      Eigen::internal::ptranspose(square);
#pragma GCC unroll 16
      for (int k = 0; k < side; ++k) store_unaligned(to + (j + k) * to_stride + i, square.packet[k]);
    }
  }
}

/// One axis of a copy, with its strides in both operands.
struct CopiedAxis {
  int64_t size, to, from;
};

}  // namespace

// A piece passes through a buffer on either side, if it has to be converted, is not whole squares, or has rows that
// would all compete for the same few lines of the cache.
template <class S>
void transpose(const Matrix& to, const Matrix& from, int64_t rows, int64_t columns) {
  alignas(64) S source[piece * piece], result[piece * piece];
  for (int64_t j = 0; j < columns; j += piece) {
    for (int64_t i = 0; i < rows; i += piece) {
      const int64_t height = smaller(piece, rows - i), width = smaller(piece, columns - j);
      const char* first = from.from(i, j).bytes();
      auto is_direct = [&](const Matrix& side) {
        return side.dtype == dtype_of<S> && height % lanes<S> == 0 && width % lanes<S> == 0 &&
               side.row_stride * sizeof(S) % 1024 != 0;
      };
      const bool reads_one_run = from.row_stride == width, reads_directly = is_direct(from);
      if (reads_one_run && !reads_directly) load_run(from.dtype, first, 1, height * width, source);
      for (int64_t k = 0, step = from.row_stride * size_of(from.dtype); !reads_one_run && k < height; ++k) {
        prefetch(first + k * step, width * size_of(from.dtype),
                 rows > i + piece ? piece * step : piece * size_of(from.dtype) - i * step);
        if (reads_directly) continue;
        if (from.dtype == dtype_of<S>) {
          copy_padded(reinterpret_cast<const S*>(first + k * step), width, source + k * piece, S{0});
        } else {
          load_run(from.dtype, first + k * step, 1, width, source + k * piece);
        }
      }
      const S* squares = reads_directly ? reinterpret_cast<const S*>(first) : source;
      const int64_t stride = reads_directly || reads_one_run ? from.row_stride : piece;
      char* place = to.from(j, i).bytes();
      if (is_direct(to)) {
        transpose_squares(reinterpret_cast<S*>(place), to.row_stride, squares, stride, height, width);
        continue;
      }
      const bool writes_one_run = to.row_stride == height;
      transpose_squares(result, writes_one_run ? height : piece, squares, stride, height, width);
      if (writes_one_run) {
        store_run(to.dtype, place, 1, height * width, result);
        continue;
      }
      for (int64_t k = 0, step = to.row_stride * size_of(to.dtype); k < width; ++k) {
        if (to.dtype == dtype_of<S>) {
          copy_unpadded(result + k * piece, height, reinterpret_cast<S*>(place + k * step));
        } else {
          store_run(to.dtype, place + k * step, 1, height, result + k * piece);
        }
      }
    }
  }
}

template <class S>
void copy_matrix(const Matrix& to, const Matrix& from, int64_t rows, int64_t columns) {
  if (to.column_stride != 1) return transpose<S>(to.transposed(), from, rows, columns);
  if (from.column_stride != 1) return transpose<S>(to, from.transposed(), columns, rows);
  if (to.row_stride == columns && from.row_stride == columns) {
    columns *= rows;
    rows = 1;
  }
  for (int64_t i = 0; i < rows; ++i) {
    const Matrix source = from.from(i, 0), target = to.from(i, 0);
    if (to.dtype == from.dtype) {
      copy_bytes(target.bytes(), source.bytes(), columns * size_of(to.dtype));
    } else if (to.dtype == dtype_of<S>) {
      load_run(from.dtype, source.data, 1, columns, reinterpret_cast<S*>(target.bytes()));
    } else if (from.dtype == dtype_of<S>) {
      store_run(to.dtype, target.bytes(), 1, columns, static_cast<const S*>(source.data));
    } else {
      Buffer<S> values;
      for (int64_t j = 0; j < columns; j += block) {
        load_run<S>(from.dtype, source.from(0, j).data, 1, smaller(block, columns - j), values);
        store_run<S>(to.dtype, target.from(0, j).bytes(), 1, smaller(block, columns - j), values);
      }
    }
  }
}

template void copy_matrix<float>(const Matrix&, const Matrix&, int64_t, int64_t);
template void copy_matrix<double>(const Matrix&, const Matrix&, int64_t, int64_t);
template void transpose<float>(const Matrix&, const Matrix&, int64_t, int64_t);
template void transpose<double>(const Matrix&, const Matrix&, int64_t, int64_t);

bool copy_by_transposing(const Call& call) {
  const Array& to = *call.out[0];
  const Array* from = call.in[slot_a];
  if (!from || call.compute == DType::i64 || from->shape() != to.shape()) return false;

  CopiedAxis axes[Shape::max_rank];
  int rank = 0;
  for (std::size_t i = 0; i < to.rank(); ++i) {
    if (to.shape()[i] > 1) axes[rank++] = {to.shape()[i], to.strides()[i], from->strides()[i]};
  }
  // Takes out the axis that lies along an operand's memory, with those that continue it in both.
  auto take_along = [&](int64_t CopiedAxis::*stride) {
    CopiedAxis run{1, 0, 0};
    for (int i = 0; i < rank; ++i) {
      const CopiedAxis next = axes[i];
      if (run.size == 1 ? next.*stride != 1 : next.to != run.size * run.to || next.from != run.size * run.from)
        continue;
      run = run.size == 1 ? next : CopiedAxis{run.size * next.size, run.to, run.from};
      axes[i] = axes[--rank];
      i = -1;
    }
    return run;
  };
  const CopiedAxis rows = take_along(&CopiedAxis::to), columns = take_along(&CopiedAxis::from);
  if (rows.size < 8 || columns.size < 8) return false;

  constexpr int64_t side = 4 * piece;  // of one task
  const int64_t down = ceil_div(rows.size, side), across = ceil_div(columns.size, side);
  const int64_t tasks = to.numel() / (rows.size * columns.size) * down * across;
  parallel_for(tasks, to.numel() / tasks, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t row = task % down * side, column = task / down % across * side;
      Matrix target = Matrix{to.data(), to.dtype(), columns.to}.from(column, row);
      Matrix source = Matrix{from->data(), from->dtype(), rows.from}.from(row, column);
      for (int64_t i = 0, index = task / (down * across); i < rank; index /= axes[i++].size) {
        target = target.from(0, index % axes[i].size * axes[i].to);
        source = source.from(0, index % axes[i].size * axes[i].from);
      }
      (call.compute == DType::f64 ? transpose<double> : transpose<float>)(target, source,
                                                                          smaller(side, rows.size - row),
                                                                          smaller(side, columns.size - column));
    }
  });
  return true;
}

}  // namespace mantissa::detail::cpu::MANTISSA_SIMD
