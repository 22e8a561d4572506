// Ops that put values in another order.
#include <algorithm>

#include "../autograd/ops/common.h"
#include "../autograd/ops/creation.h"
#include "functions.h"

namespace mantissa {

using namespace detail;
using std::int64_t;

namespace {

/// The reverse of `diagonal`, for matrices in the last two axes: zeros, with `values` on a diagonal. In the flattened
/// matrix, a row's worth of zeros follows each value.
Tensor on_diagonal(const Tensor& values, int64_t offset, int64_t rows, int64_t columns) {
  Shape shape = with_size(values.shape(), values.dim() - 1, rows);
  shape.push_back(columns);
  const int64_t count = values.size(-1);
  if (count == 0) return zeros(shape, values.dtype(), values.device());
  const int64_t start = offset >= 0 ? offset : -offset * columns, span = (count - 1) * (columns + 1) + 1;
  const Tensor spaced = slice(flatten(pad(unsqueeze(values, -1), {0, columns}), -2), -1, 0, span);
  return reshape(pad(spaced, {start, rows * columns - start - span}), shape);
}

}  // namespace

TopK sort(const Tensor& x, int64_t axis, bool descending) {
  const Array& array = array_of(x, "sort");
  return topk(x, array.shape()[wrap_axis("sort", axis, array.rank())], axis, descending);
}

Tensor argsort(const Tensor& x, int64_t axis, bool descending) {
  wrap_axis("argsort", axis, array_of(x, "argsort").rank());
  return sort(x.detach(), axis, descending).indices;
}

Tensor flip(const Tensor& x, const Axes& axes) {
  axis_set("flip", axes, array_of(x, "flip").rank());
  if (axes.empty() || x.dim() == 0) return clone(x);
  Tensor y = x;
  for (const int64_t axis : axes) y = index_select(y, axis, arange(x.size(axis) - 1, -1, -1, DType::i64, x.device()));
  return y;
}

Tensor roll(const Tensor& x, int64_t shift, int64_t axis) {
  const Array& array = array_of(x, "roll");
  const int64_t size = std::max<int64_t>(array.shape()[wrap_axis("roll", axis, array.rank())], 1);
  const int64_t cut = size - (shift % size + size) % size;
  const WithPolicy no_casts(nullptr);
  return concat({slice(x, axis, cut), slice(x, axis, 0, cut)}, axis);
}

Tensor diagonal(const Tensor& x, int64_t offset, int64_t first, int64_t second) {
  const Array& array = array_of(x, "diagonal");
  if (array.rank() < 2) fail("diagonal", "needs at least two axes, but got ", array);
  const auto down = static_cast<int64_t>(wrap_axis("diagonal", first, array.rank()));
  const auto across = static_cast<int64_t>(wrap_axis("diagonal", second, array.rank()));
  if (down == across) fail("diagonal", "needs two different axes, but got ", first, " and ", second, " of ", array);
  Axes order;
  for (int64_t axis = 0; axis < x.dim(); ++axis) {
    if (axis != down && axis != across) order.push_back(axis);
  }
  order.push_back(down);
  order.push_back(across);

  const Tensor matrices = permute(x, order);
  const int64_t rows = matrices.size(-2), columns = matrices.size(-1);
  offset = std::clamp(offset, -rows, columns);
  const int64_t top = std::max<int64_t>(-offset, 0), left = std::max<int64_t>(offset, 0);
  const Shape& strides = matrices.strides();
  const std::size_t last = array.rank() - 2;
  Tensor y = wrap(array_of(matrices).view(
      with_axis(leading(matrices.shape(), last), last, std::min(rows - top, columns - left)),
      with_axis(leading(strides, last), last, strides[-2] + strides[-1]), top * strides[-2] + left * strides[-1]));
  if (Entry* entry = put_on_tape(y, "diagonal", {&matrices}))
    entry->backward = [=](Backward& b) { b.give(0, on_diagonal(b.grad(), offset, rows, columns)); };
  return y;
}

}  // namespace mantissa
