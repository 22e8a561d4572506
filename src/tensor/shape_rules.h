// The arithmetic of shapes. `op` names the caller in errors.
#pragma once

#include "shape.h"

namespace mantissa::detail {

/// A set of axes, one bit each.
using AxisSet = unsigned;

/// The product of the sizes of axes [first, last).
inline std::int64_t product(const Shape& shape, std::size_t first, std::size_t last) {
  std::int64_t count = 1;
  for (std::size_t i = first; i < last; ++i) count *= shape[i];
  return count;
}

constexpr std::int64_t most_elements = std::int64_t{1} << 56;

/// The number of elements, after checking that no size is negative and that their bytes can be addressed.
std::int64_t checked_numel(const char* op, const Shape& shape);

/// Row-major strides, in elements.
Shape contiguous_strides(const Shape& shape);

/// Turns an axis that may count from the end into an index below `rank`.
std::size_t wrap_axis(const char* op, std::int64_t axis, std::size_t rank);

/// The axes that a reduction covers. A 0-d tensor accepts axis 0 or -1.
AxisSet axis_set(const char* op, const Axes& axes, std::size_t rank);

/// `shape` with `axes` removed, or with their sizes set to 1.
Shape reduced_shape(const Shape& shape, AxisSet axes, bool keepdim);

/// Widens `shape` to cover `other` as well. Returns false if they do not broadcast.
bool broadcast_with(Shape& shape, const Shape& other);

/// Whether `from` broadcasts to exactly `to`.
bool broadcasts_to(const Shape& from, const Shape& to);

Shape with_size(Shape shape, std::size_t axis, std::int64_t size);
Shape with_axis(const Shape& shape, std::size_t axis, std::int64_t size);
Shape without_axis(const Shape& shape, std::size_t axis);
Shape leading(const Shape& shape, std::size_t count);

}  // namespace mantissa::detail
