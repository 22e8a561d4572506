// New tensors. With no dtype, floating ones get `default_dtype()`.
#pragma once

#include <optional>

#include "../tensor.h"

namespace mantissa {

namespace detail {
Tensor from_host(const void* values, std::size_t count, const Shape& shape, DType dtype);
}

/// `values` in row-major order. An integer dtype refuses values that it cannot hold.
Tensor tensor(const std::vector<double>& values, const Shape& shape, std::optional<DType> dtype = {},
              Device device = {});
/// `values` along one axis.
Tensor tensor(const std::vector<double>& values);
template <std::same_as<DType> D>  // a template, so that `tensor({1}, {})` means an empty shape
Tensor tensor(const std::vector<double>& values, D dtype) {
  return tensor(values, {static_cast<std::int64_t>(values.size())}, dtype);
}

/// An exact copy of `values`, in the dtype of T: double, float, int64_t, int32_t or uint8_t.
template <class T>
Tensor from_vector(const std::vector<T>& values, const Shape& shape) {
  return detail::from_host(values.data(), values.size(), shape, detail::native_dtype<T>());
}

/// Options of `from_blob`.
struct BlobOptions {
  Shape strides = {};                      ///< in elements, and not negative; by default row-major
  Device device = {};                      ///< where the memory is
  std::shared_ptr<const void> owner = {};  ///< is kept until the last view goes; with none, the memory must last
};
/// A tensor in the host's own memory, with no copy. Each sees the other's writes.
Tensor from_blob(void* data, const Shape& shape, DType dtype, const BlobOptions& options = {});
/// The same in the dtype of T: double, float, int64_t, int32_t, uint8_t or bool.
template <class T>
Tensor from_blob(T* data, const Shape& shape, const BlobOptions& options = {}) {
  static_assert(!std::is_const_v<T>,
                "a tensor can be written, so it cannot wrap const memory: copy it with from_vector");
  return from_blob(data, shape, detail::native_dtype<std::remove_const_t<T>>(), options);
}

/// A copy of `values` that wants a gradient: a leaf of the tape.
Tensor parameter(const Tensor& values);

/// Every element the same.
Tensor full(const Shape& shape, double value, std::optional<DType> dtype = {}, Device device = {});
Tensor zeros(const Shape& shape, std::optional<DType> dtype = {}, Device device = {});
Tensor ones(const Shape& shape, std::optional<DType> dtype = {}, Device device = {});
/// The same, with the shape, dtype and device of `other`.
Tensor full_like(const Tensor& other, double value);
Tensor zeros_like(const Tensor& other);
Tensor ones_like(const Tensor& other);

/// start, start + step, ... up to but not including `end`. Integer arguments give i64.
Tensor arange(const Operand& start, const Operand& end, const Operand& step = 1, std::optional<DType> dtype = {},
              Device device = {});
Tensor arange(const Operand& start, const Operand& end, DType dtype, Device device = {});
Tensor arange(const Operand& end, std::optional<DType> dtype = {}, Device device = {});
/// `steps` evenly spaced values that include both ends.
Tensor linspace(double start, double end, std::int64_t steps, std::optional<DType> dtype = {}, Device device = {});
/// The identity matrix.
Tensor eye(std::int64_t n, std::optional<DType> dtype = {}, Device device = {});

/// Restarts this thread's random numbers. A seed gives the same numbers in every dtype, up to rounding.
void manual_seed(std::uint64_t seed);
/// Uniform on [0, 1).
Tensor rand(const Shape& shape, std::optional<DType> dtype = {}, Device device = {});
/// Standard normal.
Tensor randn(const Shape& shape, std::optional<DType> dtype = {}, Device device = {});
/// The same two, with the shape, dtype and device of `other`.
Tensor rand_like(const Tensor& other);
Tensor randn_like(const Tensor& other);
/// Uniform integers in [low, high).
Tensor randint(std::int64_t low, std::int64_t high, const Shape& shape, DType dtype = DType::i64, Device device = {});
/// The integers from 0 to n - 1 in random order.
Tensor randperm(std::int64_t n, Device device = {});
/// Draws `count` indices from each row of non-negative `weights`, which need not sum to 1.
Tensor multinomial(const Tensor& weights, std::int64_t count, bool replacement = false);

}  // namespace mantissa
