#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <string>
#include <vector>

namespace mantissa {

/// The size of each axis. It reads like a `std::vector<int64_t>`, converts to and from one, and never allocates.
class Shape {
 public:
  using value_type = std::int64_t;
  /// The most axes that a tensor can have.
  static constexpr std::size_t max_rank = 12;

  Shape() = default;
  Shape(std::initializer_list<std::int64_t> sizes) {
    for (const std::int64_t size : sizes) push_back(size);
  }
  Shape(const std::vector<std::int64_t>& sizes) {
    for (const std::int64_t size : sizes) push_back(size);
  }
  operator std::vector<std::int64_t>() const { return {begin(), end()}; }

  std::size_t size() const { return rank_; }
  bool empty() const { return rank_ == 0; }
  /// The size of an axis. A negative one counts from the end.
  std::int64_t& operator[](std::int64_t axis) { return sizes_[place(axis)]; }
  std::int64_t operator[](std::int64_t axis) const { return sizes_[place(axis)]; }
  std::int64_t back() const { return (*this)[-1]; }
  const std::int64_t* begin() const { return sizes_; }
  const std::int64_t* end() const { return sizes_ + rank_; }

  void push_back(std::int64_t size) {
    if (rank_ == max_rank) fail_rank();
    sizes_[rank_++] = size;
  }

  friend bool operator==(const Shape& a, const Shape& b) {
    if (a.rank_ != b.rank_) return false;
    for (std::size_t i = 0; i < a.rank_; ++i) {
      if (a.sizes_[i] != b.sizes_[i]) return false;
    }
    return true;
  }

 private:
  [[noreturn]] static void fail_rank();
  [[noreturn]] void fail_axis(std::int64_t axis) const;

  [[gnu::always_inline]] std::size_t place(std::int64_t axis) const {
    const std::size_t index = static_cast<std::size_t>(axis) + (axis < 0 ? rank_ : 0);
    if (index >= rank_) fail_axis(axis);
    return index;
  }

  std::size_t rank_ = 0;
  std::int64_t sizes_[max_rank] = {};
};

/// One axis or a list of them. Negative axes count from the end. In a reduction, an empty list means all axes.
struct Axes : Shape {
  using Shape::Shape;
  Axes() = default;
  template <std::integral T>
  requires(!std::same_as<T, bool>)  // so that neither `max(x, 0.5)` nor `sum(x, true)` compiles
      Axes(T axis)
      : Shape{static_cast<std::int64_t>(axis)} {}
};

/// Such as "[2, 3]".
std::string to_string(const Shape& shape);
std::ostream& operator<<(std::ostream& out, const Shape& shape);

}  // namespace mantissa
