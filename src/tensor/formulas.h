// The value and the derivatives of every elementwise op, each written once over a number type T.
//
// T is a SIMD vector on the CPU, one number on a GPU, and a Tensor when backward itself has to be differentiable.
// `value` maps the inputs a, b, c to the result y. `da`, `db` and `dc` map the result's gradient g to an input's
// gradient. elementwise.h lists the ops, and says what each derivative reads.
#pragma once

#include "portable.h"

namespace mantissa::detail::formula {

template <class T>
struct Args {
  T a, b, c, y, g;
};

/// The nearest number to `a` that is not below `low`, or not further than `limit` from 0. NaN stays NaN.
template <class T>
MANTISSA_SHARED T at_least(const T& a, double low) {
  return where(a < low, low, a);
}
template <class T>
MANTISSA_SHARED T within(const T& a, double limit) {
  return where(a > limit, limit, at_least(a, -limit));
}

/// p q / r, with no overflow or underflow on the way. Factors on opposite sides of 1 have a product that lies between
/// them, so they are multiplied first. Otherwise the division comes first, and either brings p back or moves it the way
/// that q does.
template <class T>
MANTISSA_SHARED T times_over(const T& p, const T& q, const T& r) {
  const auto product_first = (abs(p) - 1.0) * (abs(q) - 1.0) <= 0.0 || q == 0.0;
  return p * where(product_first, q, 1.0) / r * where(product_first, 1.0, q);
}

/// The derivative of tanh, 1 / cosh(a)^2. The usual 1 - tanh(a)^2 is 0 wherever tanh rounds to 1: in bf16, from a
/// = 3.5.
template <class T>
MANTISSA_SHARED T tanh_derivative(const T& a) {
  const T s = sigmoid(-2.0 * abs(a));  // at most 1/2, so 1 - s loses nothing
  return 4.0 * s * (1.0 - s);
}

/// The same, given y = tanh(a). A Tensor keeps that for the next derivative, which then takes no exponential.
template <class T>
MANTISSA_SHARED T tanh_derivative(const T& a, const T& /*y*/) {
  return tanh_derivative(a);
}

/// The second derivative of tanh, given y = tanh(a) and the first derivative.
template <class T>
MANTISSA_SHARED T tanh_curvature(const T& /*a*/, const T& y, const T& derivative) {
  return -2.0 * y * derivative;
}

/// The normal distribution function. With erfc in place of 1 + erf, the left tail does not cancel.
template <class T>
MANTISSA_SHARED T normal_cdf(const T& a) {
  return 0.5 * erfc(a * -0.7071067811865476);  // 1/sqrt(2)
}

template <class T>
MANTISSA_SHARED T normal_density(const T& a) {
  return 0.3989422804014327 * exp(-0.5 * a * a);  // 1/sqrt(2 pi)
}

// Defines one formula, in which a, b, c, y and g are in scope.
#define FORMULA(name, ...)                               \
  template <class T>                                     \
  MANTISSA_SHARED static T name(const Args<T>& args) {   \
    [[maybe_unused]] const auto& [a, b, c, y, g] = args; \
    return __VA_ARGS__;                                  \
  }

// clang-format off
struct Copy       { FORMULA(value, a)                 FORMULA(da, g) };
struct Add        { FORMULA(value, a + b)             FORMULA(da, g)             FORMULA(db, g) };
struct Sub        { FORMULA(value, a - b)             FORMULA(da, g)             FORMULA(db, -g) };
struct Mul        { FORMULA(value, a * b)             FORMULA(da, g * b)         FORMULA(db, g * a) };
struct Div        { FORMULA(value, a / b)             FORMULA(da, g / b)         FORMULA(db, -times_over(g, a / b, b)) };
struct Neg        { FORMULA(value, -a)                FORMULA(da, -g) };
struct Abs        { FORMULA(value, abs(a))            FORMULA(da, g * sign(a)) };
struct Square     { FORMULA(value, a * a)             FORMULA(da, a * g * 2.0) };
struct Reciprocal { FORMULA(value, 1.0 / a)           FORMULA(da, -g * y * y) };
struct Sqrt       { FORMULA(value, sqrt(a))           FORMULA(da, 0.5 * g / y) };
struct Rsqrt      { FORMULA(value, 1.0 / sqrt(a))     FORMULA(da, -0.5 * g * y * y * y) };
struct Exp        { FORMULA(value, exp(a))            FORMULA(da, g * y) };
struct Expm1      { FORMULA(value, expm1(a))          FORMULA(da, g * exp(a)) };
struct Log        { FORMULA(value, log(a))            FORMULA(da, g / a) };
struct Log1p      { FORMULA(value, log1p(a))          FORMULA(da, g / (1.0 + a)) };
struct Sin        { FORMULA(value, sin(a))            FORMULA(da, g * cos(a)) };
struct Cos        { FORMULA(value, cos(a))            FORMULA(da, -g * sin(a)) };
struct Tan        { FORMULA(value, tan(a))            FORMULA(da, g * (1.0 + y * y)) };
struct Asin       { FORMULA(value, asin(a))           FORMULA(da, g / sqrt((1.0 - a) * (1.0 + a))) };
struct Acos       { FORMULA(value, acos(a))           FORMULA(da, -g / sqrt((1.0 - a) * (1.0 + a))) };
struct Sinh       { FORMULA(value, sinh(a))           FORMULA(da, g * cosh(a)) };
struct Cosh       { FORMULA(value, cosh(a))           FORMULA(da, g * sinh(a)) };
struct Tanh       { FORMULA(value, tanh(a))           FORMULA(da, g * tanh_derivative(a, y)) };
struct Erf        { FORMULA(value, erf(a))            FORMULA(da, g * (1.1283791670955126 * exp(-a * a))) };  // 2/sqrt(pi)
struct Sigmoid    { FORMULA(value, sigmoid(a))        FORMULA(da, g * (0.25 * tanh_derivative(0.5 * a))) };

// For a Tensor, these functions are ops of their own, so that higher derivatives keep their digits too, and save few
// values. b is tanh(a), and c its derivative.
struct TanhDerivative { FORMULA(value, tanh_derivative(a))  FORMULA(da, g * tanh_curvature(a, b, y)) };
struct TanhCurvature  { FORMULA(value, tanh_curvature(a, b, c))  FORMULA(da, g * (c * (6.0 * b * b - 2.0))) };
struct NormalCdf      { FORMULA(value, normal_cdf(a))       FORMULA(da, g * normal_density(a)) };

// Step functions have a gradient of zero.
struct Floor      { FORMULA(value, floor(a))          FORMULA(da, zeros_like(g)) };
struct Ceil       { FORMULA(value, -floor(-a))        FORMULA(da, zeros_like(g)) };
struct Round      { FORMULA(value, round(a))          FORMULA(da, zeros_like(g)) };
struct Sign       { FORMULA(value, where(a > 0.0, 1.0, where(a < 0.0, -1.0, a)))  FORMULA(da, zeros_like(g)) };

struct Equal        { FORMULA(value, where(a == b, 1.0, 0.0)) };
struct NotEqual     { FORMULA(value, where(a != b, 1.0, 0.0)) };
struct Less         { FORMULA(value, where(a < b, 1.0, 0.0)) };
struct LessEqual    { FORMULA(value, where(a <= b, 1.0, 0.0)) };
struct Greater      { FORMULA(value, where(a > b, 1.0, 0.0)) };
struct GreaterEqual { FORMULA(value, where(a >= b, 1.0, 0.0)) };
struct And          { FORMULA(value, where(a != 0.0 && b != 0.0, 1.0, 0.0)) };
struct Or           { FORMULA(value, where(a != 0.0 || b != 0.0, 1.0, 0.0)) };
struct Xor          { FORMULA(value, where(a != 0.0, where(b == 0.0, 1.0, 0.0), where(b != 0.0, 1.0, 0.0))) };
struct Not          { FORMULA(value, where(a == 0.0, 1.0, 0.0)) };
struct IsNan        { FORMULA(value, where(a != a, 1.0, 0.0)) };
struct IsInf        { FORMULA(value, where(a == a && a * 0.0 != 0.0, 1.0, 0.0)) };
struct IsFinite     { FORMULA(value, where(a * 0.0 == 0.0, 1.0, 0.0)) };

// A comparison with NaN is false. The selections below are arranged so that a NaN then comes through.

struct Relu {
  FORMULA(value, where(a <= 0.0, 0.0, a))
  FORMULA(da, where(y <= 0.0, 0.0, g))
};

struct LeakyRelu {  // b is the slope
  FORMULA(value, where(a < 0.0, where(b == 0.0, 0.0, a) * b, a))
  FORMULA(da, where(a <= 0.0, g * b, g))
};

struct Maximum {  // a tie shares the gradient
  FORMULA(value, where(a > b || a != a, a, b))
  FORMULA(da, where(a < b, 0.0, where(a == b, 0.5 * g, g)))
  FORMULA(db, where(a > b, 0.0, where(a == b, 0.5 * g, g)))
};

struct Minimum {
  FORMULA(value, where(a < b || a != a, a, b))
  FORMULA(da, where(a > b, 0.0, where(a == b, 0.5 * g, g)))
  FORMULA(db, where(a < b, 0.0, where(a == b, 0.5 * g, g)))
};

struct Clamp {  // a between b and c; where the bounds cross, c wins
  FORMULA(value, where(a != a, a, where(a > c || b > c || c != c, c, where(a < b || b != b, b, a))))
  FORMULA(da, where(a < b || a > c, 0.0, g))
  FORMULA(db, where(a < b && b <= c, g, 0.0))
  FORMULA(dc, where(a > c || b > c, g, 0.0))
};

struct Where {  // c is the condition
  FORMULA(value, where(c != 0.0, a, b))
  FORMULA(da, where(c != 0.0, g, 0.0))
  FORMULA(db, where(c != 0.0, 0.0, g))
};

struct Dropout {  // b is 1 for a survivor and else 0, and c is the gain
  FORMULA(value, a * (b * c))
  FORMULA(da, g * (b * c))
};

struct Standardize {  // (a - b) c, in halves, because a - b may overflow
  FORMULA(value, (0.5 * a - 0.5 * b) * c * 2.0)
  FORMULA(da, g * c)
  FORMULA(db, -g * c)
  FORMULA(dc, (0.5 * a - 0.5 * b) * g * 2.0)
};

struct Pow {  // the selections keep 0 x inf out of the derivatives where a is 0 or infinite
  FORMULA(value, pow(a, b))
  FORMULA(da, by_base(a, b, g))
  FORMULA(db, g * pow(a, b) * log(where((a == 0.0 && b >= 0.0) || (1.0 / a == 0.0 && b < 0.0), 1.0, a)))

  /// g b a^(b - 1). For a small b, a^(b - 1) leaves the range before a^b does, so there it is a^b / a.
  template <class T>
  MANTISSA_SHARED static T by_base(const T& a, const T& b, const T& g) {
    const auto divides = b < 0.5 && a != 0.0 && a * 0.0 == 0.0;
    const T power = pow(a, where(divides || (a == 0.0 && b == 0.0), b, b - 1.0));
    return times_over(g, where(power == 0.0 && b * 0.0 != 0.0, 0.0, b) * power, where(divides, a, 1.0));
  }
};

struct Log2 {  // which is exact for a power of two
  FORMULA(value, where(a == leading_power(a), round(log(a) * 1.4426950408889634), log(a) * 1.4426950408889634))
  FORMULA(da, g / a * 1.4426950408889634)  // 1 / log(2)
};

struct Lgamma { FORMULA(value, lgamma(a)) };  // its derivative is a series, in functions/special.cpp

struct Atan {  // past 1e9, 1 + a^2 rounds to a^2, and dividing by a twice keeps that from overflowing
  FORMULA(value, atan(a))
  FORMULA(da, g / where(abs(a) > 1e9, a, 1.0) / where(abs(a) > 1e9, a, 1.0 + a * a))
};

struct Atan2 {
  FORMULA(value, atan2(a, b))
  FORMULA(da, over_squares(g, b, a))
  FORMULA(db, -over_squares(g, a, b))

  /// g p / (p^2 + q^2), with p and q in units of the larger one. It is 0 at the origin and at infinity.
  template <class T>
  MANTISSA_SHARED static T over_squares(const T& g, const T& p, const T& q) {
    const T larger = where(abs(p) > abs(q) || p != p, abs(p), abs(q));
    const auto vanishes = larger == 0.0 || 1.0 / larger == 0.0;
    const T unit = where(vanishes, 1.0, larger);
    const T u = where(vanishes, 0.0, p) / unit, v = where(vanishes, 1.0, q) / unit;
    return times_over(g, u / (u * u + v * v), unit);
  }
};

struct Softplus {  // log(1 + e^a), arranged so that exp cannot overflow
  FORMULA(value, where(a < 0.0, 0.0, a) + log1p(exp(-abs(a))))
  FORMULA(da, g * sigmoid(a))
};

/// The derivative of sigmoid(u), given s = sigmoid(u). What 1 - s loses is too small to show in `gate_derivative`. But
/// it would show in the derivative of that, so a Tensor takes this from u.
template <class T>
MANTISSA_SHARED T gate_slope(const T& /*u*/, const T& s) {
  return s * (1.0 - s);
}

/// The derivative of a x sigmoid(u), given the derivative of u.
template <class T, class U>
MANTISSA_SHARED T gate_derivative(const T& a, const T& u, const U& du) {
  const T s = sigmoid(u);
  return s + a * gate_slope(u, s) * du;
}

// These three multiply a by a gate. Each limits a to where the gate still moves in f64, which keeps inf x 0 out.

struct Silu {
  FORMULA(value, at_least(a, -800.0) * sigmoid(a))
  FORMULA(da, g * gate_derivative(within(a, 800.0), a, 1.0))
};

struct Gelu {
  FORMULA(value, at_least(a, -40.0) * normal_cdf(a))
  FORMULA(da, g * derivative(within(a, 40.0)))

  template <class T>
  MANTISSA_SHARED static T derivative(const T& a) {
    return normal_cdf(a) + a * normal_density(a);
  }
};

struct GeluTanh {  // a (1 + tanh(u)) / 2 = a sigmoid(2u), with u = sqrt(2 / pi) (a + 0.044715 a^3)
  static constexpr double k1 = 2 * 0.7978845608028654;
  static constexpr double k3 = k1 * 0.044715;
  FORMULA(value, at_least(a, -30.0) * sigmoid(a * (k1 + k3 * a * a)))
  FORMULA(da, g * derivative(within(a, 30.0)))

  template <class T>
  MANTISSA_SHARED static T derivative(const T& a) {
    return gate_derivative(a, a * (k1 + k3 * a * a), k1 + 3 * k3 * a * a);
  }
};

struct LogitLoss {  // binary cross-entropy of the logit a against the probability b
  FORMULA(value, weighted(a, where(a < 0.0, -b, 1.0 - b)) + log1p(exp(-abs(a))))
  FORMULA(da, g * excess(a, b))
  FORMULA(db, -g * a)

  /// An infinite logit that agrees with its target costs nothing.
  template <class T>
  MANTISSA_SHARED static T weighted(const T& a, const T& weight) {
    return weight * where(weight == 0.0, 0.0, a);
  }

  /// sigmoid(a) - b. For a positive a, both are measured from 1, where a sigmoid has no digits to spare.
  template <class T>
  MANTISSA_SHARED static T excess(const T& a, const T& b) {
    const T tail = sigmoid(where(a < 0.0, a, -a));
    return where(a < 0.0, tail - b, (1.0 - b) - tail);
  }
};

// clang-format on

#undef FORMULA

/// Variant 0 of formula F is its value, and variant 1 + i is the gradient of input i.
template <class F, int variant, class T>
MANTISSA_SHARED T evaluate(const Args<T>& args) {
  if constexpr (variant == 0) return F::value(args);
  if constexpr (variant == 1) return F::da(args);
  if constexpr (variant == 2) return F::db(args);
  if constexpr (variant == 3) return F::dc(args);
}

}  // namespace mantissa::detail::formula
