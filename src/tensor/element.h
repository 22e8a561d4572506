// Reads and writes one element of any dtype. Kernels compute in three types only: float, double and int64_t.
#pragma once

#include <cstdint>
#include <type_traits>

#include "float_format.h"

namespace mantissa::detail {

/// The type in which kernels compute on values of `dtype`: f64, f32 or i64.
MANTISSA_SHARED constexpr DType compute_type(DType dtype) {
  if (dtype == DType::f64) return DType::f64;
  return dtype <= DType::f8e5m2 ? DType::f32 : DType::i64;
}

template <class S>
constexpr DType dtype_of = std::is_same_v<S, double>  ? DType::f64
                           : std::is_same_v<S, float> ? DType::f32
                                                      : DType::i64;

/// Calls `function(S{})` with the C++ type S of a compute type.
template <class Function>
void with_float_type(DType compute, const Function& function) {
  if (compute == DType::f64) return function(double{});
  function(float{});
}

template <class Function>
void with_compute_type(DType compute, const Function& function) {
  if (compute == DType::i64) return function(std::int64_t{});
  with_float_type(compute, function);
}

/// A C++ conversion with every case defined: a float truncates to an integer and saturates, and NaN gives 0.
template <class To, class From>
MANTISSA_SHARED To cast_number(From value) {
  if constexpr (std::is_integral_v<To> && !std::is_integral_v<From>) {
    constexpr To highest = static_cast<To>(~std::uint64_t{0} >> (64 - 8 * sizeof(To) + std::is_signed_v<To>));
    constexpr To lowest = std::is_signed_v<To> ? static_cast<To>(-highest - 1) : To{0};
    if (value != value) return 0;
    if (value >= static_cast<From>(highest)) return highest;
    if (value <= static_cast<From>(lowest)) return lowest;
  }
  return static_cast<To>(value);
}

/// A double that rounds to a narrow format just as `value` would. Past 2^53, the low bits fold into one sticky bit.
template <class S>
MANTISSA_SHARED double to_double_for_rounding(S value) {
  if constexpr (std::is_integral_v<S>) {
    constexpr S exact = S{1} << 53;
    if ((value > exact || value < -exact) && (value & 0x7ff) != 0) value = (value & ~S{0x7ff}) | 0x800;
  }
  return static_cast<double>(value);
}

template <class S>
MANTISSA_SHARED S load_element(DType dtype, const void* data, std::int64_t i) {
  switch (dtype) {
    case DType::f64: return cast_number<S>(static_cast<const double*>(data)[i]);
    case DType::f32: return cast_number<S>(static_cast<const float*>(data)[i]);
    case DType::f16:
    case DType::bf16: return cast_number<S>(decode(static_cast<const std::uint16_t*>(data)[i], format_of(dtype)));
    case DType::f8e4m3:
    case DType::f8e5m2: return cast_number<S>(decode(static_cast<const std::uint8_t*>(data)[i], format_of(dtype)));
    case DType::i64: return static_cast<S>(static_cast<const std::int64_t*>(data)[i]);
    case DType::i32: return static_cast<S>(static_cast<const std::int32_t*>(data)[i]);
    default: return static_cast<S>(static_cast<const std::uint8_t*>(data)[i]);
  }
}

template <class S>
MANTISSA_SHARED void store_element(DType dtype, void* data, std::int64_t i, S value) {
  switch (dtype) {
    case DType::f64: static_cast<double*>(data)[i] = static_cast<double>(value); break;
    case DType::f32: static_cast<float*>(data)[i] = static_cast<float>(value); break;
    case DType::f16:
    case DType::bf16:
      static_cast<std::uint16_t*>(data)[i] =
          static_cast<std::uint16_t>(encode(to_double_for_rounding(value), format_of(dtype)));
      break;
    case DType::f8e4m3:
    case DType::f8e5m2:
      static_cast<std::uint8_t*>(data)[i] =
          static_cast<std::uint8_t>(encode(to_double_for_rounding(value), format_of(dtype)));
      break;
    case DType::i64: static_cast<std::int64_t*>(data)[i] = cast_number<std::int64_t>(value); break;
    case DType::i32: static_cast<std::int32_t*>(data)[i] = cast_number<std::int32_t>(value); break;
    case DType::u8: static_cast<std::uint8_t*>(data)[i] = cast_number<std::uint8_t>(value); break;
    case DType::boolean: static_cast<std::uint8_t*>(data)[i] = value != 0; break;
  }
}

}  // namespace mantissa::detail
