// Products of many values. They are made of multiplications alone, in a logarithmic number of passes, so their
// derivatives of every order hold at zeros too, where the usual formula of the product over the factor does not.
#include "../autograd/ops/common.h"
#include "../autograd/ops/creation.h"
#include "functions.h"

namespace mantissa {

using namespace detail;
using std::int64_t;

namespace {

/// Floats are multiplied in f64, because a part of a product may be far outside the range that the whole is in.
Tensor as_factors(const Tensor& x) { return x.to(is_floating(x.dtype()) ? DType::f64 : DType::i64); }

Tensor product_along(Tensor x, int64_t axis) {
  if (x.size(axis) == 0) return sum(x, axis, true) + 1;
  while (x.size(axis) > 1) {
    const int64_t half = x.size(axis) / 2;
    const Tensor pairs = slice(x, axis, 0, half) * slice(x, axis, half, 2 * half);
    x = x.size(axis) % 2 == 0 ? pairs : concat({pairs, slice(x, axis, -1)}, axis);
  }
  return x;
}

/// The running products of neighbouring pairs are every second result, and each of the others is one more factor.
Tensor running_products(const Tensor& x, int64_t axis) {
  const int64_t size = x.size(axis), half = size / 2;
  if (size < 2) return clone(x);
  const Tensor odd = running_products(slice(x, axis, 0, 2 * half, 2) * slice(x, axis, 1, size, 2), axis);
  const Tensor even =
      concat({slice(x, axis, 0, 1), slice(odd, axis, 0, (size - 1) / 2) * slice(x, axis, 2, size, 2)}, axis);
  const Tensor merged = flatten(stack({slice(even, axis, 0, half), odd}, axis + 1), axis, axis + 1);
  return size % 2 == 0 ? merged : concat({merged, slice(even, axis, half)}, axis);
}

}  // namespace

Tensor prod(Tensor x, const Axes& axes, bool keepdim) {
  const OpScope scope(op::prod, {&x}, Inputs::as_given);
  const AxisSet over = axis_set("prod", axes, x.shape().size());
  Tensor y = as_factors(x);
  for (int64_t axis = 0; axis < x.dim(); ++axis) {
    if (over >> axis & 1) y = product_along(y, axis);
  }
  y = clone(reshape(y, reduced_shape(x.shape(), over, keepdim)));
  return is_floating(x.dtype()) ? scope.finish(y) : y;
}

Tensor cumprod(Tensor x, int64_t axis) {
  const OpScope scope(op::cumprod, {&x}, Inputs::as_given);
  const Tensor rows = x.dim() == 0 ? unsqueeze(x, 0) : x;
  const auto along = static_cast<int64_t>(wrap_axis("cumprod", axis, rows.shape().size()));
  const Tensor y = reshape(running_products(as_factors(rows), along), x.shape());
  return is_floating(x.dtype()) ? scope.finish(y) : y;
}

}  // namespace mantissa
