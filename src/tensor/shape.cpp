#include <algorithm>
#include <ostream>

#include "message.h"
#include "shape_rules.h"

namespace mantissa {

void Shape::fail_rank() { detail::fail("Shape", "a tensor can have at most ", max_rank, " axes"); }

void Shape::fail_axis(std::int64_t axis) const { detail::fail("Shape", "there is no axis ", axis, " in ", *this); }

std::string to_string(const Shape& shape) {
  std::string result = "[";
  for (std::size_t i = 0; i < shape.size(); ++i) result += (i > 0 ? ", " : "") + std::to_string(shape[i]);
  return result + "]";
}

std::ostream& operator<<(std::ostream& out, const Shape& shape) { return out << to_string(shape); }

namespace detail {

std::int64_t checked_numel(const char* op, const Shape& shape) {
  std::int64_t extent = 1;  // leaves out the zeros, so that the strides of an empty tensor cannot overflow either
  bool empty = false;
  for (const std::int64_t size : shape) {
    if (size < 0) fail(op, "the shape ", shape, " has a negative size");
    empty |= size == 0;
    if (size > 0 && (__builtin_mul_overflow(extent, size, &extent) || extent > most_elements)) {
      fail(op, "the shape ", shape, " has too many elements");
    }
  }
  return empty ? 0 : extent;
}

Shape contiguous_strides(const Shape& shape) {
  Shape strides = shape;
  std::int64_t stride = 1;
  for (std::size_t i = shape.size(); i-- > 0;) {
    strides[i] = stride;
    stride *= std::max<std::int64_t>(shape[i], 1);
  }
  return strides;
}

std::size_t wrap_axis(const char* op, std::int64_t axis, std::size_t rank) {
  const auto count = static_cast<std::int64_t>(rank);
  if (rank == 0) fail(op, "axis ", axis, " is out of range: a 0-d tensor has no axes");
  if (axis < -count || axis >= count) fail(op, "axis ", axis, " is out of range [", -count, ", ", count - 1, "]");
  return static_cast<std::size_t>(axis < 0 ? axis + count : axis);
}

AxisSet axis_set(const char* op, const Axes& axes, std::size_t rank) {
  const AxisSet all = (1U << rank) - 1;
  AxisSet set = 0;
  for (const std::int64_t axis : axes) {
    const AxisSet bit = 1U << wrap_axis(op, axis, std::max<std::size_t>(rank, 1));
    if (set & bit) fail(op, "axis ", axis, " appears twice in ", axes);
    set |= bit;
  }
  return axes.empty() ? all : set & all;
}

Shape reduced_shape(const Shape& shape, AxisSet axes, bool keepdim) {
  Shape result;
  for (std::size_t i = 0; i < shape.size(); ++i) {
    if (!(axes >> i & 1)) {
      result.push_back(shape[i]);
    } else if (keepdim) {
      result.push_back(1);
    }
  }
  return result;
}

bool broadcast_with(Shape& shape, const Shape& other) {
  while (shape.size() < other.size()) shape = with_axis(shape, 0, 1);
  const std::size_t extra = shape.size() - other.size();
  for (std::size_t i = 0; i < other.size(); ++i) {
    std::int64_t& size = shape[extra + i];
    if (size == 1) size = other[i];
    if (size != other[i] && other[i] != 1) return false;
  }
  return true;
}

bool broadcasts_to(const Shape& from, const Shape& to) {
  Shape both = to;
  return broadcast_with(both, from) && both == to;
}

Shape with_size(Shape shape, std::size_t axis, std::int64_t size) {
  shape[axis] = size;
  return shape;
}

Shape with_axis(const Shape& shape, std::size_t axis, std::int64_t size) {
  Shape result = leading(shape, axis);
  result.push_back(size);
  for (std::size_t i = axis; i < shape.size(); ++i) result.push_back(shape[i]);
  return result;
}

Shape without_axis(const Shape& shape, std::size_t axis) { return reduced_shape(shape, 1U << axis, false); }

Shape leading(const Shape& shape, std::size_t count) {
  Shape result;
  for (std::size_t i = 0; i < count; ++i) result.push_back(shape[i]);
  return result;
}

}  // namespace detail
}  // namespace mantissa
