#include "round_to_format.h"

#include <cmath>

#include "../../tensor/generator.h"
#include "../../tensor/kernels.h"
#include "common.h"
#include "creation.h"
#include "ops.h"

namespace mantissa::detail {
namespace {

/// A call that rounds each value by itself.
kind::Round for_elements(const Format& format, const FloatInfo& limits, Rounding rounding) {
  using Overflow = kind::Round::Overflow;
  const bool is_integer = format.exponent_bits == 0;  // which is a format that is all subnormals
  const bool saturates = format.saturate || format.block != BlockScale::none || format.specials == Specials::none ||
                         is_integer || rounding == Rounding::toward_zero;
  return {.elements = {is_integer ? 1 / limits.eps : limits.smallest_normal, limits.eps, limits.max},
          .rounding = rounding,
          .overflow = saturates        ? Overflow::saturate
                      : limits.has_inf ? Overflow::inf
                                       : Overflow::nan};
}

/// Adds the blocks, for matrices of `shape` whose sums run along `axis`.
void add_blocks(kind::Round& op, const Format& format, const Shape& shape, int axis) {
  op.rule = format.block;
  op.is_one_block = format.block_shape == BlockShape::tensor;
  const std::int64_t along = op.is_one_block                         ? 1
                             : format.block_shape == BlockShape::row ? shape[axis]
                                                                     : format.block_size;
  const std::int64_t across = format.block_shape == BlockShape::square ? format.block_size : 1;
  op.block_rows = std::min(shape[1], axis == 1 ? along : across);
  op.block_columns = std::min(shape[2], axis == 2 ? along : across);

  const auto [e, m, specials] = format.scale;
  if (m == 0) {
    const int bias = (1 << (e - 1)) - 1;
    op.scale_grid = {power_of_two(-bias), 1, power_of_two(bias)};
    op.least_scale = op.scale_grid.smallest_normal;
  } else {
    const FloatInfo limits = finfo(Format{e, m, specials});
    op.scale_grid = {limits.smallest_normal, limits.eps, limits.max};
    op.least_scale = format.block == BlockScale::nearest ? 0 : limits.smallest_subnormal;
  }
  op.top_binade = power_of_two(std::ilogb(op.elements.largest));
  op.tensor_target = format.tensor_scale ? op.scale_grid.largest * op.elements.largest : 0;
}

/// One scale for each block. Those of runs have the other axis along memory, as an H100's products want them.
Array room_for_scales(const kind::Round& op, const Shape& shape, int axis, Device device) {
  const Shape blocks{ceil_div(shape[1], op.block_rows), ceil_div(shape[2], op.block_columns)};
  return with_axis_order(axis == 2 ? Shape{1, 2} : Shape{2, 1}, blocks, DType::f32, device);
}

/// `which` tells apart the operands that would otherwise see the same state.
Array draw_key(Device device, std::int64_t which) {
  if (!rounding_spares_generator()) return draw(RandomOp::integer, {}, DType::i64, device, 0, 0x1p53);
  const Bookkeeping bookkeeping;
  return draw_from(array_of(wrap(generator_state(device)) + 1 + which), RandomOp::integer, {}, DType::i64, 0, 0x1p53);
}

}  // namespace

bool& rounding_spares_generator() {
  static constinit thread_local bool spares = false;
  return spares;
}

Quantized round_to_format(const Array& values, std::int64_t axis, const RoundingPlan& plan) {
  const FloatInfo limits = finfo(plan.format);
  const Device device = values.device();
  const Shape given = values.rank() == 0 ? Shape{1} : values.shape();
  const std::size_t along = wrap_axis("quantize", axis, given.size());

  // The kernel sees a batch of matrices, in which that axis is the columns if it is the last, and else the rows.
  const int inner = along + 1 == given.size() ? 2 : 1;
  const std::size_t rows = inner == 2 && along > 0 ? along - 1 : along;
  const Shape matrices = given.size() == 1
                             ? Shape{1, 1, given[0]}
                             : Shape{product(given, 0, rows), given[rows], product(given, rows + 1, given.size())};
  const std::int64_t length = plan.transforms ? round_up<std::int64_t>(given[along], hadamard_size) : given[along];
  const Shape padded = with_size(matrices, inner, length);

  Quantized result{Array(values.rank() == 0 ? Shape{} : with_size(given, along, length), plan.dtype, device)};
  result.is_transformed = plan.transforms;
  const bool has_scales = size_of(plan.dtype) == 1;
  if (values.numel() == 0) {
    if (plan.has_step || has_scales) result.step = filled({}, 1, DType::f32, device);
    return result;
  }
  kind::Round op = for_elements(plan.format, limits, plan.rounding);
  if (plan.format.block != BlockScale::none) add_blocks(op, plan.format, padded, inner);
  op.hadamard_axis = plan.transforms ? inner : 0;

  const Array x = contiguous(values).reshaped(matrices);
  const DType compute = compute_type(values.dtype());
  if (plan.role && observing()) {
    kind::Round first_half = op;
    first_half.only_scales = true;
    const Array scaled(padded, compute, device);
    launch({"quantize", first_half, compute, {&scaled}, {&x}});
    observing()->quantizes(*plan.role, scaled, to_string(plan.format), limits);
  }

  const bool draws = plan.rounding == Rounding::stochastic;
  const Array key = draws ? draw_key(device, 2 * static_cast<int>(plan.role.value_or(Role{})) + inner) : Array();
  const Array out = result.codes.reshaped(padded);
  if (has_scales) {
    result.step = room_for_scales(op, padded, inner, device);
  } else if (plan.has_step) {
    result.step = Array({}, DType::f32, device);
  }
  const Array* step = if_defined(result.step);
  launch({"quantize",
          op,
          compute,
          {&out, has_scales ? nullptr : step, has_scales ? step : nullptr},
          {&x, if_defined(key)}});
  return result;
}

Tensor hadamard_transform(const Tensor& matrix, std::int64_t axis) {
  const Array identity = array_of(eye(hadamard_size, DType::f32, matrix.device()));
  const Tensor h = wrap(round_to_format(identity, 1, {.format = {}, .transforms = true}).codes);
  const Tensor rows = transpose(matrix, axis, 1).to(DType::f32);
  const std::int64_t count = rows.size(0), runs = ceil_div<std::int64_t>(rows.size(1), hadamard_size);
  const Tensor padded = reshape(pad(rows, {0, runs * hadamard_size - rows.size(1)}), {count * runs, hadamard_size});
  return transpose(reshape(matmul(padded, h), {count, runs * hadamard_size}), axis, 1);
}

}  // namespace mantissa::detail
