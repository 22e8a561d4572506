#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>

namespace mantissa {

/// The type of a tensor's elements.
enum class DType : std::uint8_t { f64, f32, f16, bf16, f8e4m3, f8e5m2, i64, i32, u8, boolean };

/// Whether `dtype` is a floating-point type.
constexpr bool is_floating(DType dtype) { return dtype <= DType::f8e5m2; }

/// The bytes that one element takes.
constexpr std::int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::f64:
    case DType::i64: return 8;
    case DType::f32:
    case DType::i32: return 4;
    case DType::f16:
    case DType::bf16: return 2;
    default: return 1;
  }
}

/// The dtype of an op on an `a` and a `b`. Two floating types of which neither holds the other give f32.
DType promote_types(DType a, DType b);

/// The dtype of new floating tensors: f32 unless it was set, and f64 inside an fp64 context.
DType default_dtype();

/// Sets the default dtype for all threads. It must be a floating type.
void set_default_dtype(DType dtype);

/// How autocast treats an op: run it in 16 bits, keep it in f32, or follow its inputs.
enum class CastClass : std::uint8_t { allow, deny, other };

/// The limits of a floating type.
struct FloatInfo {
  int bits = 0;
  int exponent_bits = 0;
  int mantissa_bits = 0;  ///< stored bits, without the leading 1
  double eps = 0;         ///< the gap between 1 and the next value
  double max = 0;
  double min = 0;  ///< -max
  double smallest_normal = 0;
  double smallest_subnormal = 0;
  bool has_inf = true;
};

/// The limits of `dtype`, which must be a floating type.
FloatInfo finfo(DType dtype);

/// `value` rounded to a floating `dtype`, as sign, exponent and mantissa: 1.5 in f16 is "0 01111 1000000000".
std::string format_bits(double value, DType dtype);

/// The enumerator's name, such as "bf16".
std::string to_string(DType dtype);
std::ostream& operator<<(std::ostream& out, DType dtype);

}  // namespace mantissa
