#pragma once

#include <concepts>
#include <iosfwd>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "../tensor/device.h"
#include "../tensor/dtype.h"
#include "../tensor/error.h"
#include "../tensor/shape.h"
#include "handle.h"

namespace mantissa {

class Operand;
struct GradOptions;

namespace detail {
struct Access;

/// The dtype whose elements are laid out as T.
template <class T>
constexpr DType native_dtype() {
  if constexpr (std::is_same_v<T, double>) {
    return DType::f64;
  } else if constexpr (std::is_same_v<T, float>) {
    return DType::f32;
  } else if constexpr (std::is_same_v<T, bool>) {
    return DType::boolean;
  } else if constexpr (std::is_same_v<T, std::uint8_t>) {
    return DType::u8;
  } else {
    static_assert(std::signed_integral<T> && sizeof(T) >= 4, "use double, float, int64_t, int32_t, uint8_t or bool");
    return sizeof(T) == 8 ? DType::i64 : DType::i32;
  }
}
}  // namespace detail

/// A handle to an array of numbers, and to the history of how they were computed. Copies of a handle share both, so
/// `const` protects the handle and not the numbers.
class Tensor {
 public:
  /// An undefined tensor, which stands for "none".
  Tensor() = default;
  Tensor(const Tensor&) = default;
  Tensor(Tensor&&) = default;
  ~Tensor() = default;
  /// Rebinds the handle. To write values, use `copy_`; `t[0] = v` does not compile.
  Tensor& operator=(const Tensor&) & = default;
  Tensor& operator=(Tensor&&) & = default;

  bool defined() const { return handle_.get() != nullptr; }
  const Shape& shape() const;
  /// The distance between neighbours along each axis, in elements.
  const Shape& strides() const;
  DType dtype() const;
  Device device() const;
  /// The number of elements.
  std::int64_t numel() const;
  /// The number of axes.
  std::int64_t dim() const;
  /// The size of one axis.
  std::int64_t size(std::int64_t axis) const;

  /// A differentiable conversion, rounded to nearest with ties to even. Returns this tensor if nothing changes.
  Tensor to(DType dtype) const;
  Tensor to(Device device) const;
  /// A view of one entry along the first axis. A negative index counts from the end.
  Tensor operator[](std::int64_t index) const;
  /// A copy of the entries along the first axis that integers name, or of those where a boolean mask of the leading
  /// axes holds.
  Tensor operator[](const Tensor& index) const;

  /// The only element.
  double item() const;
  /// The elements in row-major order, converted to T.
  template <class T>
  std::vector<T> to_vector() const {
    std::vector<std::conditional_t<std::is_same_v<T, bool>, std::uint8_t, T>> values(numel());
    read(values.data(), detail::native_dtype<T>());
    if constexpr (std::is_same_v<T, bool>) {
      return {values.begin(), values.end()};
    } else {
      return values;
    }
  }

  /// The address of the first element, on the tensor's device; see `strides`. T must be the dtype's C++ type, or void.
  /// It is good until the last view goes, or a module converts the tensor. The tape does not notice writes through it.
  template <class T = void>
  T* data_ptr() const {
    if constexpr (!std::is_void_v<T>) require_dtype(detail::native_dtype<std::remove_const_t<T>>());
    return static_cast<T*>(expose());
  }

  // Writes in place. They are not differentiable: where a gradient is wanted, they throw unless under `NoGrad`.
  const Tensor& operator+=(const Operand& other) const&;
  const Tensor& operator-=(const Operand& other) const&;
  const Tensor& operator*=(const Operand& other) const&;
  const Tensor& operator/=(const Operand& other) const&;
  /// Copies `source`, broadcast to this shape, from any dtype and device.
  const Tensor& copy_(const Tensor& source) const&;
  const Tensor& fill_(double value) const&;
  // The same on a temporary. `x[mask] += 1` would change only a copy, so that throws.
  const Tensor& operator+=(const Operand& other) const&& { return as_target("+=") += other; }
  const Tensor& operator-=(const Operand& other) const&& { return as_target("-=") -= other; }
  const Tensor& operator*=(const Operand& other) const&& { return as_target("*=") *= other; }
  const Tensor& operator/=(const Operand& other) const&& { return as_target("/=") /= other; }
  const Tensor& copy_(const Tensor& source) const&& { return as_target("copy_").copy_(source); }
  const Tensor& fill_(double value) const&& { return as_target("fill_").fill_(value); }

  /// Whether gradients flow to or through this tensor.
  bool requires_grad() const;
  /// Makes a floating tensor with no history want a gradient, or stops it.
  const Tensor& requires_grad_(bool wanted = true) const;
  /// A view of the same numbers with no history.
  Tensor detach() const;
  /// Adds the gradient of this tensor to the `grad()` of every leaf that it depends on.
  void backward() const;
  void backward(const GradOptions& options) const;
  /// The same, for a tensor whose own gradient is `seed`.
  void backward(const Tensor& seed) const;
  /// What `backward` has accumulated: undefined before it, and after `zero_grad`.
  Tensor grad() const;
  /// Replaces the gradient with a copy of `grad`.
  void set_grad(const Tensor& grad) const;
  /// Drops the gradient.
  void zero_grad() const;
  /// Makes `backward` keep the gradient of this intermediate result too.
  void retain_grad() const;

 private:
  friend struct detail::Access;
  void read(void* values, DType as) const;
  void require_dtype(DType wanted) const;
  void* expose() const;
  const Tensor& as_target(const char* op) const;

  detail::Handle handle_;
};

/// An argument that is a tensor or a C++ number. A number keeps all its digits, and never widens a floating tensor.
class Operand {
 public:
  Operand(const Tensor& tensor) : tensor_(&tensor) {}
  template <std::floating_point T>
  Operand(T value) : value_(static_cast<double>(value)) {}
  template <std::integral T>
  Operand(T value) : value_(static_cast<double>(value)), is_integer_(true) {
    if constexpr (sizeof(T) > 4) {
      if (value > T{1} << 53 || (std::is_signed_v<T> && value < -(T{1} << 53))) fail_inexact(std::to_string(value));
    }
  }

 private:
  friend struct detail::Access;
  [[noreturn]] static void fail_inexact(const std::string& value);

  const Tensor* tensor_ = nullptr;
  double value_ = 0;
  bool is_integer_ = false;
};

/// The values, then the dtype and shape, the device if it is a GPU, and the op that made them.
std::string to_string(const Tensor& tensor);
std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

}  // namespace mantissa
