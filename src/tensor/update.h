// The optimizers' update rules, written once over a number type T. Coefficients are worked out in double.
#pragma once

#include <cmath>

#include "philox.h"

namespace mantissa::detail {

/// Scalars: momentum, weight decay, and 1 for Nesterov's form.
struct SgdRule {
  double rate, momentum, decay;
  bool nesterov;

  MANTISSA_SHARED SgdRule(const double* scalars, double lr)
      : rate(lr), momentum(scalars[0]), decay(scalars[1]), nesterov(scalars[2] != 0) {}

  template <class T>
  MANTISSA_SHARED void apply(T& weight, T grad, T& velocity, T& /*unused*/) const {
    if (decay != 0) grad = grad + decay * weight;
    if (momentum != 0) {
      velocity = momentum * velocity + grad;
      grad = nesterov ? grad + momentum * velocity : velocity;
    }
    weight = weight - rate * grad;
  }
};

/// Scalars: beta1, beta2, eps, weight decay. Adam adds the decay to the gradient, and AdamW shrinks the weight.
struct AdamRule {
  double beta1, beta2, eps, decay, shrink, step_size, root_correction;

  // The moments start at zero, so after t steps they are too small by the factors 1 - beta^t.
  MANTISSA_SHARED AdamRule(const double* scalars, double lr, double t, bool decoupled)
      : beta1(scalars[0]),
        beta2(scalars[1]),
        eps(scalars[2]),
        decay(decoupled ? 0 : scalars[3]),
        shrink(decoupled ? 1 - lr * scalars[3] : 1),
        step_size(lr / (1 - ::pow(beta1, t))),
        root_correction(1 / ::sqrt(1 - ::pow(beta2, t))) {}

  template <class T>
  MANTISSA_SHARED void apply(T& weight, T grad, T& mean, T& mean_square) const {
    if (decay != 0) grad = grad + decay * weight;
    mean = beta1 * mean + (1 - beta1) * grad;
    mean_square = beta2 * mean_square + (1 - beta2) * grad * grad;
    weight = shrink * weight - step_size * mean / (sqrt(mean_square) * root_correction + eps);
  }
};

/// Sets the weight to its "gradient". It stores the result of any other optimizer with the rounding of these.
struct AssignRule {
  template <class T>
  MANTISSA_SHARED void apply(T& weight, T value, T& /*unused*/, T& /*unused*/) const {
    weight = value;
  }
};

/// A 16-bit weight of 1 cannot take a step of 1e-4: the sum rounds back to 1. The update's second operand, the
/// remainder, keeps such steps from being lost. Its dtype tells how.
enum class Remainder : std::uint8_t {
  none,
  master,        ///< f32: the whole value, which the weight is a rounding of
  compensation,  ///< bf16: the value minus the weight, as in Kahan's summation
  random_key,  ///< one i64: nothing is kept, but the weight is rounded up or down at random, so it is right on average
};

MANTISSA_HOST Remainder remainder_kind(const Array* remainder) {
  if (!remainder) return Remainder::none;
  const DType dtype = remainder->dtype();
  return dtype == DType::f32    ? Remainder::master
         : dtype == DType::bf16 ? Remainder::compensation
                                : Remainder::random_key;
}

/// What a weight lacks of its value. In bf16, a difference just short of half a gap would round to exactly half, and
/// the sum might then round to the other neighbour and be taken for stale. Such a one is shortened by a bit.
template <class T>
MANTISSA_SHARED T compensation(T value, T weight) {
  const T difference = value - weight;
  const T power = leading_power(difference);
  return where(abs(difference) > power * (2 - 0x1p-7), where(difference < 0.0, -power, power) * (2 - 0x1p-7),
               difference);
}

/// Eight 16-bit fractions in [0, 1), for the elements from 8 * `group` on.
MANTISSA_SHARED void random_fractions(std::uint64_t key, std::int64_t group, float* fractions) {
  const RandomBits bits = philox(key, group);
  for (int i = 0; i < 8; ++i) fractions[i] = static_cast<float>(bits.word[i / 4] >> i % 4 * 16 & 0xffff) * 0x1p-16F;
}

/// One of the two values of `format` around x: the farther from zero with the chance that makes the mean x.
template <class T>
MANTISSA_SHARED T round_stochastically(T x, T fraction, FloatFormat format) {
  const T smallest_normal = power_of_two(format.min_exponent());
  const T power = leading_power(x);
  const T gap = where(power > smallest_normal, power, smallest_normal) * power_of_two(-format.mantissa_bits);
  const T gaps = abs(x) / gap;
  const T size = (floor(gaps) + where(gaps - floor(gaps) > fraction, 1.0, 0.0)) * gap;
  return where(x < 0.0, -size, size);
}

/// Sums squares for an L2 norm. A second sum, scaled down, takes over where the squares of doubles overflow.
template <class T>
struct SquareSum {
  T plain = 0.0;
  T scaled = 0.0;

  MANTISSA_SHARED void add(T value) {
    const T small = value * 0x1p-600;
    plain = plain + value * value;
    scaled = scaled + small * small;
  }
  MANTISSA_SHARED void merge(const SquareSum& other) {
    plain = plain + other.plain;
    scaled = scaled + other.scaled;
  }
  MANTISSA_SHARED double norm() const { return plain * 0 == 0 ? ::sqrt(plain) : ::sqrt(scaled) * 0x1p600; }
};

}  // namespace mantissa::detail
