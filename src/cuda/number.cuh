// Num<S>: one float, double or int64_t, as the number type of the shared formulas. Unlike a plain float, it turns the
// formulas' double constants into its own type, and so keeps the arithmetic in that type.
#pragma once

#include <cmath>
#include <type_traits>

#include "../tensor/portable.h"
#include "ptx.cuh"

namespace mantissa::detail::cuda {

template <class S>
struct Num {
  S v;

  Num() = default;
  MANTISSA_SHARED Num(double value) : v(static_cast<S>(value)) {}
  MANTISSA_SHARED static Num of(S value) {
    Num number;
    number.v = value;
    return number;
  }

  // Integers add and multiply as unsigned, so that they wrap.
  using Ring = std::conditional_t<std::is_integral_v<S>, std::uint64_t, S>;
  friend MANTISSA_SHARED Num operator+(Num a, Num b) { return of(S(Ring(a.v) + Ring(b.v))); }
  friend MANTISSA_SHARED Num operator-(Num a, Num b) { return of(S(Ring(a.v) - Ring(b.v))); }
  friend MANTISSA_SHARED Num operator*(Num a, Num b) { return of(S(Ring(a.v) * Ring(b.v))); }
  friend MANTISSA_SHARED Num operator/(Num a, Num b) { return of(a.v / b.v); }
  friend MANTISSA_SHARED Num operator-(Num a) { return of(S(-Ring(a.v))); }

  /// The result of a comparison.
  struct Mask {
    bool holds;

    friend MANTISSA_SHARED Mask operator&&(Mask a, Mask b) { return {a.holds && b.holds}; }
    friend MANTISSA_SHARED Mask operator||(Mask a, Mask b) { return {a.holds || b.holds}; }
    friend MANTISSA_SHARED Num where(Mask mask, Num a, Num b) { return of(mask.holds ? a.v : b.v); }
  };
  friend MANTISSA_SHARED Mask operator==(Num a, Num b) { return {a.v == b.v}; }
  friend MANTISSA_SHARED Mask operator!=(Num a, Num b) { return {a.v != b.v}; }
  friend MANTISSA_SHARED Mask operator<(Num a, Num b) { return {a.v < b.v}; }
  friend MANTISSA_SHARED Mask operator<=(Num a, Num b) { return {a.v <= b.v}; }
  friend MANTISSA_SHARED Mask operator>(Num a, Num b) { return {a.v > b.v}; }
  friend MANTISSA_SHARED Mask operator>=(Num a, Num b) { return {a.v >= b.v}; }
};

// CUDA's accurate functions, never the fast approximations. Integers are already whole.
#define MANTISSA_FUNCTION(name, from)                             \
  template <class S>                                              \
  MANTISSA_SHARED Num<S> name(Num<S> x) {                         \
    if constexpr (std::is_same_v<S, float>) x.v = ::from##f(x.v); \
    if constexpr (std::is_same_v<S, double>) x.v = ::from(x.v);   \
    return x;                                                     \
  }
#define MANTISSA_LIBM(name) MANTISSA_FUNCTION(name, name)
// clang-format off
MANTISSA_FUNCTION(round, rint) MANTISSA_LIBM(floor) MANTISSA_LIBM(sqrt) MANTISSA_LIBM(exp) MANTISSA_LIBM(expm1)
MANTISSA_LIBM(log) MANTISSA_LIBM(log1p) MANTISSA_LIBM(sin) MANTISSA_LIBM(cos) MANTISSA_LIBM(tan) MANTISSA_LIBM(asin)
MANTISSA_LIBM(acos) MANTISSA_LIBM(atan) MANTISSA_LIBM(sinh) MANTISSA_LIBM(cosh) MANTISSA_LIBM(tanh) MANTISSA_LIBM(erf)
MANTISSA_LIBM(erfc) MANTISSA_LIBM(lgamma)
#undef MANTISSA_LIBM
#undef MANTISSA_FUNCTION

template <class S>
MANTISSA_SHARED Num<S> pow(Num<S> a, Num<S> b) {
  // clang-format on
  if (b.v == 1 || b.v == 2) return b.v == 1 ? a : a * a;
  if constexpr (std::is_same_v<S, float>) a.v = ::powf(a.v, b.v);
  if constexpr (std::is_same_v<S, double>) a.v = ::pow(a.v, b.v);
  return a;
}

template <class S>
MANTISSA_SHARED Num<S> atan2(Num<S> a, Num<S> b) {
  if constexpr (std::is_same_v<S, float>) a.v = ::atan2f(a.v, b.v);
  if constexpr (std::is_same_v<S, double>) a.v = ::atan2(a.v, b.v);
  return a;
}

template <class S>
MANTISSA_SHARED Num<S> abs(Num<S> x) {
  return where(x <= 0.0, 0.0 - x, x);
}

template <class S>
MANTISSA_SHARED Num<S> sign(Num<S> x) {
  return where(x > 0.0, 1.0, where(x < 0.0, -1.0, x));
}

template <class S>
MANTISSA_SHARED Num<S> zeros_like(Num<S> /*unused*/) {
  return 0.0;
}

/// a / b for a b from 1 to 2. In f32, one Newton step on the hardware's reciprocal is as good as a division, and has no
/// branch for the ends of the range.
template <class S>
__device__ __forceinline__ Num<S> over_small(Num<S> a, Num<S> b) {
  if constexpr (std::is_same_v<S, float>) {
    const float reciprocal = quick_reciprocal(b.v);
    const float rough = a.v * reciprocal;
    return Num<S>::of(::fmaf(::fmaf(-b.v, rough, a.v), reciprocal, rough));
  } else {
    return a / b;
  }
}

template <class S>
__device__ __forceinline__ Num<S> sigmoid(Num<S> x) {
  const Num<S> e = exp(where(x < 0.0, x, -x));
  return over_small(where(x < 0.0, e, 1.0), 1.0 + e);
}

/// The magnitude with its mantissa cleared: the power of two at or below a normal x.
MANTISSA_SHARED Num<float> leading_power(Num<float> x) {
  return Num<float>::of(bit_cast<float>(bit_cast<std::uint32_t>(x.v) & 0x7f800000));
}
MANTISSA_SHARED Num<double> leading_power(Num<double> x) {
  return bit_cast<double>(bit_cast<std::uint64_t>(x.v) & std::uint64_t{0x7ff} << 52);
}

}  // namespace mantissa::detail::cuda
