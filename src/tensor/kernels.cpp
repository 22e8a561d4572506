#include "kernels.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "program/recorder.h"

namespace mantissa::detail {
namespace {

/// The array as [outer, size of `axis`, inner].
Array around_axis(const Array& array, std::size_t axis) {
  const Shape& shape = array.shape();
  return array.reshaped({product(shape, 0, axis), shape[axis], product(shape, axis + 1, shape.size())});
}

void launch_index(const char* name, const Kind& kind, const Array& out, const Array& in, std::size_t axis,
                  const Array& index) {
  const Array to = around_axis(out, axis);
  const Array from = around_axis(contiguous(in), axis);
  const Array places = around_axis(index, axis);
  launch({name, kind, compute_type(in.dtype()), {&to}, {&from, &places}});
}

}  // namespace

void map_into(const Array& out, MapOp op, int variant, DType compute, const MapInputs& inputs) {
  launch({info(op).name,
          kind::Map{op, variant, inputs.scalars},
          compute,
          {&out},
          {inputs.arrays.data(), inputs.arrays.size()}});
}

void copy_into(const Array& to, const Array& from) {
  map_into(to, MapOp::copy, 0, compute_type(from.dtype()), {.arrays = {&from}});
}

void fill(const Array& array, double value) {
  // Rounding to a narrow type here is exact from then on. On its way through f32, the value would round twice.
  const DType dtype = array.dtype();
  if (is_floating(dtype) && size_of(dtype) < 4) value = decode(encode(value, format_of(dtype)), format_of(dtype));
  map_into(array, MapOp::copy, 0, compute_type(dtype), {.scalars = {value}});
}

Array filled(const Shape& shape, double value, DType dtype, Device device) {
  Array result(shape, dtype, device);
  fill(result, value);
  return result;
}

Array clone(const Array& array) {
  Array result(array.shape(), array.dtype(), array.device());
  copy_into(result, array);
  return result;
}

Array with_axis_order(const Shape& strides, const Shape& shape, DType dtype, Device device) {
  auto stride = [&](std::size_t axis) { return strides[axis] == 0 ? INT64_MAX : strides[axis]; };
  std::array<std::size_t, Shape::max_rank> order{};
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(std::span(order).first(shape.size()), [&](std::size_t a, std::size_t b) {
    return stride(a) != stride(b) ? stride(a) > stride(b) : a < b;
  });
  Shape dense = shape;
  std::int64_t step = 1;
  for (std::size_t i = shape.size(); i-- > 0; step *= shape[order[i]]) dense[order[i]] = step;
  return Array(shape, dtype, device).view(shape, dense);
}

Array contiguous(const Array& array) { return array.is_contiguous() ? array : clone(array); }

Array convert(const Array& array, DType dtype) {
  if (array.dtype() == dtype) return array;
  Array result(array.shape(), dtype, array.device());
  copy_into(result, array);
  return result;
}

Array transfer(const Array& array, Device device) {
  if (array.device() == device) return array;
  refuse_in_recording("to", "moving a tensor to another device", "move it before the call");
  require_memory("to", array);
  if (!array.device().is_cuda()) {
    return Array::from_host(contiguous(array).data(), array.shape(), array.dtype(), device);
  }
  const Array host(array.shape(), array.dtype(), Device::cpu());
  array.to_host(host.data());
  return transfer(host, device);
}

Array reduce(ReduceOp op, const Array& x, AxisSet axes, DType dtype, double divisor) {
  Shape kept_first;
  for (const AxisSet reduced : {0U, 1U}) {
    for (std::size_t i = 0; i < x.rank(); ++i) {
      if ((axes >> i & 1) == reduced) kept_first.push_back(static_cast<std::int64_t>(i));
    }
  }
  const Array in = x.permuted(kept_first);
  Array result(reduced_shape(x.shape(), axes, false), dtype, x.device());
  const DType compute = compute_type(op == ReduceOp::sum ? promote_types(x.dtype(), dtype) : x.dtype());
  launch(
      {"reduce", kind::Reduce{op, static_cast<std::size_t>(std::popcount(axes)), divisor}, compute, {&result}, {&in}});
  return result;
}

Array order(OrderOp op, const Array& x, std::int64_t count, const Array* values) {
  const Array in = contiguous(x);
  Array result(with_size(x.shape(), x.rank() - 1, count), DType::i64, x.device());
  launch({"topk", kind::Order{op}, compute_type(x.dtype()), {&result}, {&in, values}});
  return result;
}

Array gather(const char* name, const Array& table, std::size_t axis, const Array& index) {
  Array result(index.shape(), table.dtype(), table.device());
  launch_index(name, kind::Gather{}, result, table, axis, index);
  return result;
}

Array scatter_add(const char* name, const Array& table, std::size_t axis, const Array& index, const Array& items) {
  const Array sums(table.shape(), compute_type(table.dtype()), table.device());
  copy_into(sums, table);
  scatter_add_into(name, sums, axis, index, items);
  return convert(sums, table.dtype());
}

void scatter_add_into(const char* name, const Array& table, std::size_t axis, const Array& index, const Array& items) {
  launch_index(name, kind::ScatterAdd{}, table, convert(items, table.dtype()), axis, index);
}

void scatter_into(const char* name, const Array& table, std::size_t axis, const Array& index, const Array& items) {
  launch_index(name, kind::Scatter{}, table, items, axis, index);
}

Array rescale(const char* name, const std::vector<const Array*>& arrays, const Array* factor, bool stores) {
  Array norm({}, DType::f64, arrays.front()->device());
  std::vector<const Array*> in(1 + arrays.size(), factor);
  std::copy(arrays.begin(), arrays.end(), in.begin() + 1);
  std::vector<const Array*> out(in.begin(), factor && stores ? in.end() : in.begin() + 1);
  out[0] = &norm;
  launch({name, kind::Rescale{}, DType::f64, out, in});
  return norm;
}

void require(const char* name, const Array& condition, const char* message, const Array* value) {
  launch({.name = name, .kind = kind::Require{message}, .in = {&condition, value}});
}

}  // namespace mantissa::detail
