// The simple functions that formulas call, for Vec, and what vec_exp.h and vec_trig.h are built with. Vector code does
// the common range, and the C library the arguments at the edges. No lane's result depends on its neighbours.
#pragma once

#include "vec.h"

namespace mantissa::detail::cpu::MANTISSA_SIMD {

template <class S>
constexpr bool is_float = std::is_same_v<S, float>;

template <class S>
constexpr S infinity = std::numeric_limits<S>::infinity();

/// Replaces the lanes of `y` that `mask` selects with `exact` of the same lanes of the arguments.
template <class S, class Function, class... Arguments>
[[gnu::noinline]] Vec<S> recompute(Vec<S> y, typename Vec<S>::Mask mask, Function* exact, Arguments... x) {
  for (int i = 0; i < lanes<S>; ++i) {
    if (mask.bits[i]) y.v[i] = static_cast<S>(exact(x.v[i]...));
  }
  return y;
}

template <class S>
MANTISSA_SHARED Vec<S> except(Vec<S> y, typename Vec<S>::Mask mask, Vec<S> x, double (*exact)(double)) {
  return any(mask) ? recompute(y, mask, exact, x) : y;
}

template <class S>
MANTISSA_SHARED Vec<S> except(Vec<S> y, typename Vec<S>::Mask mask, Vec<S> a, Vec<S> b,
                              double (*exact)(double, double)) {
  return any(mask) ? recompute(y, mask, exact, a, b) : y;
}

template <class S>
MANTISSA_SHARED Packet<S> packet(Vec<S> x) {
  return x.v;
}

template <class S>
MANTISSA_SHARED Vec<S> abs(Vec<S> x) {
  if constexpr (std::is_integral_v<S>) {
    return where(x < 0.0, -x, x);
  } else {
    return Eigen::internal::pabs(packet(x));
  }
}

template <class S>
MANTISSA_SHARED Vec<S> sign(Vec<S> x) {
  return where(x > 0.0, 1.0, where(x < 0.0, -1.0, x));
}

template <class S>
MANTISSA_SHARED Vec<S> zeros_like(Vec<S> /*unused*/) {
  return 0.0;
}

/// To the nearest integer, with ties to even. Adding 2^(digits - 1) leaves no room for a fraction.
template <class S>
MANTISSA_SHARED Vec<S> round(Vec<S> x) {
  if constexpr (std::is_integral_v<S>) {
    return x;
  } else {
#ifdef __AVX2__
    return Eigen::internal::print(packet(x));
#else
    const Vec<S> big = is_float<S> ? 0x1p23 : 0x1p52;
    const Vec<S> size = abs(x) + big - big;
    return where(abs(x) < big && x != 0.0, where(x < 0.0, -size, size), x);
#endif
  }
}

template <class S>
MANTISSA_SHARED Vec<S> floor(Vec<S> x) {
#ifdef __AVX2__
  if constexpr (!std::is_integral_v<S>) return Eigen::internal::pfloor(packet(x));
#endif
  const Vec<S> nearest = round(x);
  return where(nearest > x, nearest - 1.0, nearest);
}

/// The magnitude with its mantissa cleared: the power of two at or below a normal x.
MANTISSA_SHARED Vec<float> leading_power(Vec<float> x) { return Native<float>(Native<std::int32_t>(x.v) & 0x7f800000); }
MANTISSA_SHARED Vec<double> leading_power(Vec<double> x) {
  return Native<double>(Native<int64_t>(x.v) & int64_t{0x7ff} << 52);
}

template <class S>
MANTISSA_SHARED Vec<S> sqrt(Vec<S> x) {
  return Eigen::internal::psqrt(packet(x));
}

/// The bits of each lane, as an unsigned integer.
template <class S>
using Bits = Native<std::conditional_t<is_float<S>, std::uint32_t, std::uint64_t>>;

/// `x`, negated where the sign bit of `by` is set.
template <class S>
MANTISSA_SHARED Vec<S> flip_sign(Vec<S> x, Vec<S> by) {
  return Native<S>(Bits<S>(x.v) ^ (Bits<S>(by.v) & Bits<S>(Vec<S>(-0.0).v)));
}

/// The larger magnitude, of an `amax` that is one already. A NaN wins, since its bits are the largest as an integer.
template <class S>
MANTISSA_SHARED Vec<S> with_magnitude(Vec<S> amax, Vec<S> x) {
  using Integers = decltype(Vec<S>::Mask::bits);
  const auto a = Integers(amax.v), b = Integers(abs(x).v);
  return Native<S>(a > b ? a : b);
}

/// The largest of a vector of such magnitudes.
template <class S>
MANTISSA_SHARED S largest_lane(Vec<S> amax) {
  using Integer = std::conditional_t<is_float<S>, std::int32_t, int64_t>;
  return bit_cast<S>(fold<Integer>(Native<Integer>(amax.v), [](auto a, auto b) { return a > b ? a : b; }));
}

/// Adding this to a number of moderate size rounds it to an integer, which is left in the lowest bits of the sum.
template <class S>
constexpr double integer_shift = is_float<S> ? 0x1.8p23 : 0x1.8p52;

/// a b + c, with one rounding if the instruction set has that.
template <class S>
MANTISSA_SHARED Vec<S> fma(Vec<S> a, std::type_identity_t<Vec<S>> b, std::type_identity_t<Vec<S>> c) {
  return Native<S>(Eigen::internal::pmadd<Packet<S>>(a.v, b.v, c.v));
}

/// A polynomial, or the start of a power series.
template <int terms>
struct Polynomial {
  double coefficients[terms];

  /// Horner's rule, for the even and the odd terms side by side, which halves the wait for each result.
  template <class S>
  MANTISSA_SHARED Vec<S> operator()(Vec<S> x) const {
    Vec<S> sums[2];
#pragma GCC unroll 32
    for (int k = terms - 1; k >= 0; --k)
      sums[k % 2] = k + 2 < terms ? fma(sums[k % 2], x * x, coefficients[k]) : Vec<S>(coefficients[k]);
    return fma(sums[1], x, sums[0]);
  }
};

/// The series whose term k is `coefficient(k)` x^k.
template <int terms, class Coefficient>
consteval Polynomial<terms> series(Coefficient coefficient) {
  Polynomial<terms> result{};
  for (int k = 0; k < terms; ++k) result.coefficients[k] = coefficient(k);
  return result;
}

constexpr double factorial(int n) { return n == 0 ? 1 : n * factorial(n - 1); }
constexpr double raised(double x, int n) { return n == 0 ? 1 : x * raised(x, n - 1); }
constexpr double alternating(int k) { return k % 2 == 0 ? 1 : -1; }

}  // namespace mantissa::detail::cpu::MANTISSA_SIMD
