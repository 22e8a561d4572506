#include "moments.h"

#include "../autograd/ops/creation.h"
#include "../autograd/ops/ops.h"
#include "../autograd/tensor_state.h"
#include "../tensor/kernels.h"
#include "../tensor/program/recorder.h"

namespace mantissa::detail {
namespace {

constexpr const char* moment_keys[] = {"exp_avg", "exp_avg_sq"};

/// A row for each block, and the reverse.
Tensor in_blocks(const Tensor& moment) {
  const std::int64_t blocks = ceil_div(moment.numel(), moment_block);
  const Tensor line = reshape(moment.to(DType::f32), {moment.numel()});
  return reshape(pad(line, {0, blocks * moment_block - moment.numel()}), {blocks, moment_block});
}
Tensor from_blocks(const Tensor& blocks, const Tensor& like) {
  return mantissa::clone(reshape(slice(flatten(blocks), 0, 0, like.numel()), like.shape()));
}

// A `SquareCode` plus one is 8 (exponent + 32) + mantissa, for a share of (1 + mantissa / 8) 2^exponent.

ParameterState decoded(ParameterState state) {
  const Tensor scales = state.extract(moment_scales_key).mapped();
  Tensor &mean = state.at(moment_keys[0]), &square = state.at(moment_keys[1]);
  const Tensor eighths = (in_blocks(square) + 1) / 8;
  const Tensor share = (1 + eighths - floor(eighths)) * pow(2.0, floor(eighths) - 32);
  mean = from_blocks(MeanCode::value(in_blocks(mean), slice(scales, 1, 0, 1)), mean);
  square = from_blocks(share * slice(scales, 1, 1, 2), square);
  return state;
}

ParameterState encoded(ParameterState state) {
  Tensor &mean = state.at(moment_keys[0]), &square = state.at(moment_keys[1]);
  const Tensor means = in_blocks(mean), squares = in_blocks(square);
  const Tensor amaxes[] = {max(abs(means), 1, true), max(squares, 1, true)};
  const Tensor share = maximum(where(amaxes[1] > 0, squares / amaxes[1], 0.0), 0x1.2p-32),
               exponent = floor(log2(share));
  mean = from_blocks(where(amaxes[0] > 0, means / amaxes[0] * 448, 0.0), mean).to(DType::f8e4m3);
  square = from_blocks(round(8 * (exponent + 31 + share / pow(2.0, exponent))) - 1, square).to(DType::u8);
  state[moment_scales_key] = concat({amaxes[0], amaxes[1]}, 1);
  return state;
}

}  // namespace

bool has_block_moments(const ParameterState& state) {
  const auto square = state.find(moment_keys[1]);
  return square != state.end() && square->second.dtype() == DType::u8;
}

Array room_for_moment_scales(const Tensor& parameter) {
  return {{ceil_div(parameter.numel(), moment_block), 2}, DType::f32, parameter.device()};
}

void fit_moments(ParameterState& state, const Tensor& parameter, optim::Moments wanted) {
  using optim::Moments;
  const DType wide = compute_type(parameter.dtype());
  const bool is_block8 = wanted == Moments::block8 && wide == DType::f32;
  const DType plain = wanted == Moments::bf16 && wide == DType::f32 ? DType::bf16 : wide;
  const DType dtypes[] = {is_block8 ? DType::f8e4m3 : plain, is_block8 ? DType::u8 : plain};
  const Unrecorded at_once;
  if (!state.contains(moment_keys[0])) {
    ParameterState fresh;  // so that all of it is made or none, if memory runs out
    for (int m = 0; m < 2; ++m) fresh[moment_keys[m]] = zeros(parameter.shape(), dtypes[m], parameter.device());
    if (is_block8) fresh[moment_scales_key] = wrap(room_for_moment_scales(parameter)).fill_(0);
    state.merge(fresh);
  } else if (has_block_moments(state) != is_block8) {
    state = is_block8 ? encoded(state) : decoded(state);
  }
  for (int m = 0; m < 2; ++m) convert_in_place(state.find(moment_keys[m])->second, dtypes[m], parameter.device());
  if (is_block8) convert_in_place(state.find(moment_scales_key)->second, DType::f32, parameter.device());
}

}  // namespace mantissa::detail
