// Rounds to a format. A team of threads takes one block: it finds the amax, and then reads the values again, from the
// cache, to round them. A scale for the whole tensor needs one more pass first.
#include <bit>

#include "../tensor/kernels.h"
#include "number.cuh"
#include "pack.cuh"

namespace mantissa::detail::cuda {
namespace {

struct Rounder {
  kind::Round op;
  Flat x, result;
  int64_t given_rows, given_columns, rows, columns;  // of a matrix, before and after any padding
  int64_t count, blocks, down, across;
  int team;  // a power of two up to a warp, or a whole thread block
  const std::uint64_t* key;
  unsigned long long* amax;  // the bits of a double, which order magnitudes as the doubles do, with NaN on top
  float *step, *scales;
  int64_t scale_strides[2];

  /// An element after the transform.
  template <class S>
  __device__ S at(int64_t matrix, int64_t row, int64_t column) const {
    auto given = [&](int64_t i, int64_t j) {
      return i < given_rows && j < given_columns ? load<S>(x, (matrix * given_rows + i) * given_columns + j) : S{0};
    };
    if (op.hadamard_axis == 0) return given(row, column);
    const bool is_down = op.hadamard_axis == 1;
    const int own = static_cast<int>((is_down ? row : column) % hadamard_size);
    S values[hadamard_size], value = 0;
#pragma unroll
    for (int i = 0; i < hadamard_size; ++i)
      values[i] = given(is_down ? row - own + i : row, is_down ? column : column - own + i);
    apply_hadamard(values);
#pragma unroll
    for (int i = 0; i < hadamard_size; ++i) value = i == own ? values[i] : value;
    return value;
  }
};

struct LargerOrNan {
  template <class S>
  __device__ S operator()(S a, S b) const {
    return a > b || a != a ? a : b;
  }
};

template <class S>
__global__ void find_tensor_amax(MANTISSA_ARGUMENT Rounder r) {
  S amax = 0;
  for (int64_t i = first_item(); i < r.count; i += item_stride()) {
    const int64_t line = quotient(i, r.columns), matrix = quotient(line, r.rows);
    amax = LargerOrNan()(amax, abs(Num<S>::of(r.at<S>(matrix, line - matrix * r.rows, i - line * r.columns))).v);
  }
  amax = reduce_block(amax, LargerOrNan());
  if (threadIdx.x == 0) atomicMax(r.amax, bit_cast<unsigned long long>(static_cast<double>(amax)) << 1 >> 1);
}

template <class S>
__global__ void round_blocks(MANTISSA_ARGUMENT Rounder r) {
  using N = Num<S>;
  const kind::Round& op = r.op;
  const S tensor_amax = r.amax ? static_cast<S>(bit_cast<double>(*r.amax)) : 0;
  const N factor = N::of(op.factor_for(tensor_amax));
  if (r.step && first_item() == 0) *r.step = static_cast<float>(1 / factor.v);

  // All threads take equally many turns, because those of a warp exchange their amaxes.
  const int member = static_cast<int>(threadIdx.x) % r.team;
  for (int64_t first = int64_t{blockIdx.x} * (blockDim.x / r.team); first < r.blocks; first += item_stride() / r.team) {
    const int64_t block = first + threadIdx.x / r.team;
    const int64_t band = quotient(block, r.across), matrix = quotient(band, r.down);
    const int64_t i = band - matrix * r.down, j = block - band * r.across;
    const int64_t top = i * op.block_rows, left = j * op.block_columns;
    const int64_t width = smaller(op.block_columns, r.columns - left);
    const int64_t size = block < r.blocks ? smaller(op.block_rows, r.rows - top) * width : 0;
    auto for_each_element = [&](const auto& visit) {
      for (int64_t k = member; k < size; k += r.team) {
        const int64_t row = top + quotient(k, width), column = left + k - (row - top) * width;
        visit(N::of(r.at<S>(matrix, row, column)), (matrix * r.rows + row) * r.columns + column);
      }
    };

    S amax = op.has_blocks() ? 0 : tensor_amax;
    if (op.has_blocks()) {
      for_each_element([&](N value, int64_t /*index*/) { amax = LargerOrNan()(amax, abs(value).v); });
      if (r.team > warp) amax = reduce_block(amax, LargerOrNan());
      for (int distance = r.team / 2; r.team <= warp && distance > 0; distance /= 2)
        amax = LargerOrNan()(amax, __shfl_xor_sync(0xffffffff, amax, distance));
    }
    const N scale = op.rule == BlockScale::none ? N(1.0) : op.scale_for(N::of(amax), factor);
    if (r.scales && member == 0 && size > 0)
      r.scales[i * r.scale_strides[0] + j * r.scale_strides[1]] = static_cast<float>(scale.v);

    for_each_element([&](N value, int64_t index) {
      N y = op.scaled(value, factor, scale);
      if (!op.only_scales) {
        y = op.code_for(y, N(r.key ? random_fraction(philox(*r.key, index / 8), static_cast<int>(index % 8)) : 0));
        if (!r.scales) y = r.step ? y * scale : y * scale / factor;
      }
      store(r.result, index, y.v);
    });
  }
}

/// Neighbouring threads should read neighbouring elements, so a block that is one column gets one thread.
int team_for(const kind::Round& op) {
  if (op.block_columns == 1) return 1;
  if (op.block_rows * op.block_columns >= 1024) return full_block;
  return static_cast<int>(std::bit_floor(std::min<std::uint64_t>(op.block_rows * op.block_columns, warp)));
}

}  // namespace

void run(Context& gpu, const kind::Round& op, const Call& call) {
  const Array &x = *call.in[op.x], &result = *call.out[op.result];
  const Array* scales = call.out[op.scales];
  const Array amax = op.needs_amax() ? filled({}, 0, DType::f64, gpu.device()) : Array();
  const int64_t rows = result.shape()[1], columns = result.shape()[2];
  const int64_t down = ceil_div(rows, op.block_rows), across = ceil_div(columns, op.block_columns);
  const Rounder r{op,
                  flat(&x),
                  flat(&result),
                  x.shape()[1],
                  x.shape()[2],
                  rows,
                  columns,
                  result.numel(),
                  x.shape()[0] * down * across,
                  down,
                  across,
                  team_for(op),
                  data_if<std::uint64_t>(call.in[op.key]),
                  data_if<unsigned long long>(&amax),
                  data_if<float>(call.out[op.step]),
                  data_if<float>(scales),
                  {scales ? scales->strides()[0] : 0, scales ? scales->strides()[1] : 0}};
  with_float_type(call.compute, [&]<class S>(S) {
    if (r.amax)
      launch_blocks(gpu, find_tensor_amax<S>, ceil_div<int64_t>(r.count, 8 * full_block), full_block, r,
                    reduction_bytes);
    launch_blocks(gpu, round_blocks<S>, ceil_div<int64_t>(r.blocks * r.team, full_block), full_block, r,
                  reduction_bytes);
  });
}

}  // namespace mantissa::detail::cuda
