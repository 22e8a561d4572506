// Resizing images. Each op is separable, so it treats the rows and then the columns in the same way.
#include <algorithm>
#include <cmath>

#include "../autograd/ops/common.h"
#include "../autograd/ops/creation.h"
#include "../autograd/ops/windows.h"
#include "../tensor/element.h"
#include "functions.h"

namespace mantissa {

using namespace detail;
using std::int64_t;

namespace {

void require_resizable(const char* op, const Tensor& x, Size2d size) {
  require_images(op, array_of(x, op));
  checked(op, "height", size.height, 1);
  checked(op, "width", size.width, 1);
}

/// The entries `place(i)` along an axis, for i below `count`.
Tensor entries_at(const Tensor& x, int64_t axis, int64_t count, const std::function<int64_t(int64_t)>& place) {
  std::vector<double> places(count);
  for (int64_t i = 0; i < count; ++i) places[i] = static_cast<double>(place(i));
  return index_select(x, axis, tensor(places, {count}, DType::i64, x.device()));
}

/// `value(i)`, in a shape that broadcasts along an axis of `like`, which counts from the end.
Tensor table_along(const Tensor& like, int64_t axis, int64_t count, const std::function<double(int64_t)>& value) {
  std::vector<double> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = value(i);
  return tensor(values, axis == -1 ? Shape{count} : Shape{count, 1}, like.dtype(), like.device());
}

Tensor blended(const Tensor& x, int64_t axis, int64_t count) {
  const int64_t size = x.size(axis);
  if (size == count) return x;
  // The centre of new pixel i lies at (i + 1/2) size / count - 1/2 among the old centres. In halves of 1 / count:
  auto centre = [=](int64_t i) { return std::max<int64_t>((2 * i + 1) * size - count, 0); };
  auto share = [=](int64_t i) { return static_cast<double>(centre(i) % (2 * count)) / static_cast<double>(2 * count); };
  const Tensor before = entries_at(x, axis, count, [=](int64_t i) { return centre(i) / (2 * count); });
  const Tensor after =
      entries_at(x, axis, count, [=](int64_t i) { return std::min(centre(i) / (2 * count) + 1, size - 1); });
  return before * table_along(x, axis, count, [=](int64_t i) { return 1 - share(i); }) +
         after * table_along(x, axis, count, share);
}

Tensor averaged(const Tensor& x, int64_t axis, int64_t count) {
  const int64_t size = x.size(axis);
  auto in_windows = [&](const Tensor& pixels) {
    const std::size_t at = x.dim() + axis;
    return reshape(pixels, with_axis(with_size(x.shape(), at, count), at + 1, pixels.size(axis) / count));
  };
  if (size % count == 0) return mean(in_windows(x), axis);

  // The windows overlap, and differ in length. Each is filled up to the longest with a pixel of zero.
  auto first = [=](int64_t i) { return i * size / count; };
  auto length = [=](int64_t i) { return ceil_div((i + 1) * size, count) - first(i); };
  const int64_t longest = ceil_div(size, count) + 1;
  const Tensor padded = pad(x, {0, axis == -1 ? 1 : 0, 0, axis == -2 ? 1 : 0});
  const Tensor pixels = entries_at(padded, axis, count * longest, [=](int64_t i) {
    return i % longest < length(i / longest) ? first(i / longest) + i % longest : size;
  });
  return sum(in_windows(pixels), axis) /
         table_along(x, axis, count, [=](int64_t i) { return static_cast<double>(length(i)); });
}

}  // namespace

Tensor interpolate(Tensor x, Size2d size, Interpolation mode) {
  require_resizable(op::interpolate.name, x, size);
  if (mode == Interpolation::bilinear) {
    const OpScope scope(op::interpolate, {&x}, Inputs::wide);
    const bool stays = size.height == x.size(-2) && size.width == x.size(-1);
    return scope.finish(stays ? clone(x) : blended(blended(x, -1, size.width), -2, size.height));
  }
  const OpScope scope(op::interpolate, {&x}, Inputs::real);
  const Tensor wider = entries_at(x, -1, size.width, [&](int64_t i) { return i * x.size(-1) / size.width; });
  return entries_at(wider, -2, size.height, [&](int64_t i) { return i * x.size(-2) / size.height; });
}

Tensor adaptive_avg_pool2d(Tensor x, Size2d size) {
  require_resizable(op::adaptive_avg_pool2d.name, x, size);
  const OpScope scope(op::adaptive_avg_pool2d, {&x}, Inputs::wide);
  if (size.height == 1 && size.width == 1) return scope.finish(mean(x, {-2, -1}, true));
  return scope.finish(averaged(averaged(x, -2, size.height), -1, size.width));
}

}  // namespace mantissa
