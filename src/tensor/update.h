// The optimizers' update rules, written once over a number type T. Coefficients are worked out in double.
#pragma once

#include <cmath>

#include "portable.h"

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
