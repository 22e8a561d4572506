// The exponential and the logarithm, and the functions that are built on them, for Vec.
#pragma once

#include "vec_math.h"

namespace mantissa::detail::cpu::MANTISSA_SIMD {

// ln 2 in two parts. The first is short enough that its product with an exponent is exact.
template <class S>
constexpr double ln2_high = is_float<S> ? 0.693145751953125 : 0x1.62e42feep-1;
template <class S>
constexpr double ln2_low = is_float<S> ? 1.4286068203094173e-6 : 0x1.a39ef35793c76p-33;

/// Past this size of x, e^x is subnormal or about to overflow.
template <class S>
constexpr double largest_exponent = is_float<S> ? 87 : 708;

/// e^x = 2^n e^r, with n the integer nearest to x / ln 2, and a series for e^r. The result must be a normal number.
template <class S>
struct Exponential {
  using V = Vec<S>;
  V shifted, r, lost, tail;  // e^r = 1 + r + r^2 tail, and `lost` is what rounding took from r

  /// Of x + low, where `low` holds digits that x has no room for.
  MANTISSA_SHARED explicit Exponential(V x, V low = -0.0) : shifted(fma(x, 1.4426950408889634, integer_shift<S>)) {
    constexpr auto terms = series < is_float<S> ? 6 : 12 > ([](int k) { return 1 / factorial(k + 2); });
    const V n = shifted - integer_shift<S>, high = fma(n, -ln2_high<S>, x);
    r = fma(n, -ln2_low<S>, high) + low;
    lost = fma(n, -ln2_low<S>, high - r) + low;
    tail = terms(r);
  }

  MANTISSA_SHARED V times_power(V y) const {
    return Native<S>(Bits<S>(y.v) + (Bits<S>(shifted.v) << (is_float<S> ? 23 : 52)));
  }
  MANTISSA_SHARED V value() const { return times_power(1.0 + fma(tail, r * r, r)); }
  MANTISSA_SHARED V minus_one() const { return fma(fma(tail, r * r, r), times_power(1.0), times_power(1.0) - 1.0); }

  /// `value`, with all that is small added first, so that only the last sum's rounding matters.
  MANTISSA_SHARED V careful_value() const {
    const V rough = 1.0 + r;
    return times_power(rough + ((1.0 - rough) + r + fma(tail, r * r, lost * rough)));
  }
};

template <class S>
MANTISSA_SHARED Vec<S> exp(Vec<S> x) {
  const Vec<S> gone = is_float<S> ? 104 : 746;  // from here on the result is 0 or inf, which masks make common
  const Vec<S> size = abs(x);
  const auto is_normal = size <= largest_exponent<S>;
  const Vec<S> y = Exponential<S>(where(is_normal, x, 0.0)).value();
  if (!any(!is_normal)) return y;
  return except(where(is_normal, y, where(x < 0.0, 0.0, x * infinity<S>)), !is_normal && size < gone, x, ::exp);
}

template <class S>
MANTISSA_SHARED Vec<S> expm1(Vec<S> x) {
  const Vec<S> y = Exponential<S>(where(x < -40.0, -40.0, x)).minus_one();
  return except(where(x == 0.0, x, y), !(x <= largest_exponent<S>), x, ::expm1);
}

template <class S>
MANTISSA_SHARED Vec<S> log(Vec<S> x) {
  return except(Vec<S>(Eigen::internal::plog(packet(x))), x > 0.0 && x < std::numeric_limits<S>::min(), x, ::log);
}

/// Kahan's remedy: log(u) / (u - 1) changes so slowly that the rounding of u does not matter to it.
template <class S>
MANTISSA_SHARED Vec<S> log1p(Vec<S> x) {
  const Vec<S> u = 1.0 + x;
  return except(where(u == 1.0, x, log(u) * (x / (u - 1.0))), x > 1e30, x, ::log1p);
}

template <class S>
MANTISSA_SHARED Vec<S> sigmoid(Vec<S> x) {
  const Vec<S> e = exp(-abs(x));
  return where(x < 0.0, e, 1.0) / (1.0 + e);
}

template <class S>
MANTISSA_SHARED Vec<S> tanh(Vec<S> x) {
  if constexpr (is_float<S>) {
    return where(x != x, x, Vec<S>(Eigen::internal::ptanh(packet(x))));
  } else {
    const Vec<S> e = Exponential<S>(2.0 * where(abs(x) < 20.0, abs(x), 20.0)).minus_one();
    return where(x != x, x, flip_sign(e / (e + 2.0), x));
  }
}

template <class S>
MANTISSA_SHARED Vec<S> sinh(Vec<S> x) {
  const Vec<S> e = Exponential<S>(abs(x)).minus_one();
  return except(flip_sign(0.5 * (e + e / (e + 1.0)), x), !(abs(x) <= largest_exponent<S>), x, ::sinh);
}

template <class S>
MANTISSA_SHARED Vec<S> cosh(Vec<S> x) {
  const Vec<S> e = Exponential<S>(abs(x)).value();
  return except(0.5 * e + 0.5 / e, !(abs(x) <= largest_exponent<S>), x, ::cosh);
}

/// Plain `lgamma` would write the sign of the gamma function to a global, on which threads would race.
template <class S>
[[gnu::noinline]] Vec<S> lgamma(Vec<S> x) {
  int sign = 0;
  for (int i = 0; i < lanes<S>; ++i)
    x.v[i] = static_cast<S>(is_float<S> ? ::lgammaf_r(static_cast<float>(x.v[i]), &sign) : ::lgamma_r(x.v[i], &sign));
  return x;
}

// ---- The error function

/// erfc(x) from x = 2 on: exp(-x^2) / sqrt(pi) over the continued fraction x + (1/2) / (x + (2/2) / (x + (3/2) / ...)).
/// The fraction is built from the inside out, as a numerator and a denominator, so that it takes one division.
MANTISSA_SHARED Vec<float> erfc_tail(Vec<float> x) {
  Vec<float> numerator = x + 1.3, denominator = 1.0;  // 1.3 stands for the levels that are left out
#pragma GCC unroll 8
  for (int level = 8; level > 0; --level) {
    const Vec<float> next = x * numerator + 0.5 * level * denominator;
    denominator = numerator;
    numerator = next;
  }
  return exp(-x * x) * (0.5641895835477563 * denominator / numerator);
}

/// erfc(x) for x from 0.5 to 26. The polynomial interpolates (x + 3) exp(x^2) erfc(x) at Chebyshev's points, as a
/// function of (x - 3) / (x + 3).
MANTISSA_SHARED Vec<double> erfc_tail(Vec<double> x) {
  using V = Vec<double>;
  constexpr Polynomial<20> scaled{
      {1.0740069070883398,      -0.8833944531698822,     0.5902283571040935,     -0.31046726190074336,
       0.11952776128772133,     -0.02682723461835897,    -0.0012124166359973208, 0.003034061903946181,
       -0.0005483095990275074,  -0.00027677700050220973, 0.0001075609137080485,  3.039376310818131e-05,
       -1.7468372232169044e-05, -4.734960538811114e-06,  2.7601250893498592e-06, 9.698765975651242e-07,
       -4.003555824003829e-07,  -1.9748805618498095e-07, 4.034557261071169e-08,  2.531665123641954e-08}};
  const V high = Native<double>(Bits<double>(x.v) >> 27 << 27);  // whose square is exact
  const V inverse = 1.0 / (x + 3.0);
  return Exponential<double>(-high * high, (high - x) * (high + x)).value() * inverse * scaled((x - 3.0) * inverse);
}

/// erf(x) for x from -0.5 to 0.5.
MANTISSA_SHARED Vec<double> erf_near_zero(Vec<double> x) {
  constexpr auto terms =
      series<12>([](int k) { return 1.1283791670955126 * alternating(k) / factorial(k) / (2 * k + 1); });
  return x * terms(x * x);
}

template <class S>
MANTISSA_SHARED Vec<S> erf(Vec<S> x) {
  if constexpr (is_float<S>) {
    return except(Vec<S>(Eigen::internal::perf(packet(x))), x != x || (x != 0.0 && abs(x) < 1e-30), x, ::erf);
  } else {
    const auto is_far = abs(x) > 0.5;
    if (!any(is_far)) return erf_near_zero(x);
    return where(is_far, flip_sign(1.0 - erfc_tail(where(abs(x) < 6.0, abs(x), 6.0)), x), erf_near_zero(x));
  }
}

template <class S>
MANTISSA_SHARED Vec<S> erfc(Vec<S> x) {
  if constexpr (is_float<S>) {
    const Vec<S> y = 1.0 - erf(x);
    const auto cancels = x > 2.0;
    return any(cancels) ? where(cancels, erfc_tail(where(cancels && x < 11.0, x, 11.0)), y) : y;  // 0 from 11 on
  } else {
    const Vec<S> tail = erfc_tail(where(abs(x) < 26.0, abs(x), 26.0));
    return except(where(x > 0.5, tail, where(x < -0.5, 2.0 - tail, 1.0 - erf_near_zero(x))), x > 26.0, x, ::erfc);
  }
}

// ---- Powers

/// a = 2^exponent m, for a normal `a`, with m = 1 + fraction within a factor of sqrt(2) of 1. Then log(m) = 2 atanh(s),
/// where s = (m - 1) / (m + 1).
struct Split {
  using V = Vec<double>;
  V exponent, fraction;

  MANTISSA_SHARED explicit Split(V a) {
    const Bits<double> biased =
        (Bits<double>(a.v) + (Bits<double>(V(1.0).v) - Bits<double>(V(0.7071067811865476).v))) >> 52;
    exponent = V(Native<double>(biased + Bits<double>(V(integer_shift<double>).v))) - (integer_shift<double> + 1023);
    fraction = V(Native<double>(Bits<double>(a.v) - ((biased - 1023) << 52))) - 1.0;
  }
};

/// a^b for an `a` above 0, or NaN where the C library has to decide. Doubles have digits to spare for b log(a).
MANTISSA_SHARED Vec<float> positive_power(Vec<float> a, Vec<float> b) {
  using Half = Native<float, lanes<double>>;
  struct Halves {
    Half half[2];
  };
  constexpr auto twice_atanh = series<7>([](int k) { return 2 * 1.4426950408889634 / (2 * k + 1); });
  constexpr auto power_of_fraction = series<10>([](int k) { return raised(0.6931471805599453, k) / factorial(k); });
  Halves result{};
#pragma GCC unroll 2
  for (int i = 0; i < 2; ++i) {
    auto wide = [i](Vec<float> x) -> Vec<double> {
      return __builtin_convertvector(bit_cast<Halves>(x).half[i], Native<double>);
    };
    const Split x(wide(a));
    const Vec<double> s = x.fraction / (2.0 + x.fraction);
    const Vec<double> exponent = wide(b) * fma(s, twice_atanh(s * s), x.exponent);  // to the base 2
    const Vec<double> shifted = exponent + integer_shift<double>;
    const Vec<double> power = power_of_fraction(exponent - (shifted - integer_shift<double>));
    const Vec<double> y =
        where(abs(exponent) < 1000.0, Native<double>(Bits<double>(power.v) + (Bits<double>(shifted.v) << 52)), NAN);
    result.half[i] = __builtin_convertvector(y.v, Half);
  }
  return where(a > 0.0 && a < infinity<float>, bit_cast<Native<float>>(result), NAN);
}

/// The same for doubles, which carry b log(a) as a sum of two. The error before the last rounding is below half a unit,
/// so a power that a double can hold comes out exact. Without exact products, all is left to the C library.
MANTISSA_SHARED Vec<double> positive_power([[maybe_unused]] Vec<double> a, [[maybe_unused]] Vec<double> b) {
#ifdef EIGEN_VECTORIZE_FMA
  using V = Vec<double>;
  constexpr auto atanh_tail = series<11>([](int k) { return 2.0 / (2 * k + 3); });
  const Split x(a);
  const V k = x.exponent, f = x.fraction;
  const V divisor = 2.0 + f, inverse = 1.0 / divisor, s = f * inverse, square = s * s;
  const V s_low = (fma(-s, divisor, f) - s * (f - (divisor - 2.0))) * inverse;
  const V rough = fma(k, ln2_high<double>, 2.0 * s);
  const V rest =
      fma(s * square, atanh_tail(square),
          fma(k, ln2_high<double>, -rough) + 2.0 * s + fma(k, ln2_low<double>, s_low * fma(square, 2.0, 2.0)));
  const V high = rough + rest, low = (rough - high) + rest;
  const V exponent = b * high;
  const V y = Exponential<double>(exponent, fma(b, low, fma(b, high, -exponent))).careful_value();
  const auto is_normal = a >= std::numeric_limits<double>::min() && a < infinity<double>;
  return where(is_normal && abs(b) <= 16.0 && abs(exponent) < 700.0, y, NAN);
#else
  return NAN;
#endif
}

template <class S>
[[gnu::noinline]] Vec<S> general_power(Vec<S> a, Vec<S> b) {
  const Vec<S> size = where(a == 0.0 && b > 0.0, 0.0, positive_power(abs(a), b));
  const auto is_whole = round(b) == b, is_odd = is_whole && round(0.5 * b) != 0.5 * b;
  return except(where(is_odd, flip_sign(size, a), size), size != size || (a < 0.0 && !is_whole), a, b, ::pow);
}

/// The usual exponents, and those of their derivatives, need no logarithm.
template <class S>
MANTISSA_SHARED Vec<S> pow(Vec<S> a, Vec<S> b) {
  if (!any(b != 2.0)) return a * a;
  if (!any(b != 3.0)) return a * a * a;
  Vec<S> y = where(b == 3.0, a * a * a, where(b == 2.0, a * a, where(b == 1.0, a, 1.0)));
  auto is_done = b == 0.0 || b == 1.0 || b == 2.0 || b == 3.0;
  if (!any(!is_done)) return y;
  const auto is_root = abs(b) == 0.5 && a > 0.0;
  const auto is_inverse = (b == -0.5 && is_root) || b == -1.0 || (b == -2.0 && abs(a) > 1e-18 && abs(a) < 1e18);
  if (any(is_root)) y = where(is_root, sqrt(a), y);
  if (any(is_inverse)) y = where(is_inverse, 1.0 / where(is_root, y, where(b == -1.0, a, a * a)), y);
  is_done = is_done || is_root || is_inverse;
  return any(!is_done) ? where(is_done, y, general_power(where(is_done, 1.0, a), b)) : y;
}

}  // namespace mantissa::detail::cpu::MANTISSA_SIMD
