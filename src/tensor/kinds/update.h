// The optimizers' update: its call, and its rules. A rule is written once over a number type T, which is a SIMD vector
// on the CPU and one number on a GPU. Its coefficients are worked out in double.
#pragma once

#include <cmath>

#include "moments.h"
#include "saturate.h"

namespace mantissa::detail {

enum class UpdateOp : std::uint8_t { sgd, adam, adamw, assign };

/// An optimizer's settings. Each rule reads those that it has.
struct UpdateSettings {
  double decay = 0;
  double momentum = 0;
  bool nesterov = false;
  double beta1 = 0, beta2 = 0, eps = 0;

  bool operator==(const UpdateSettings&) const = default;
};

namespace kind {

/// Updates many parameters, unless `apply` is false. The inputs end with each parameter's gradient, and the results are
/// those of `Out` for each parameter in turn. A `?` marks an operand that may be null.
///
/// A gradient is first multiplied by the f64 factors `unscale` and `clip`, and rounded to its dtype after each. If
/// there is a factor, the result goes to `final_gradient`, which is the gradient's own memory, even if `apply` is
/// false.
struct Update {
  enum In { learning_rate /*?*/, apply /*?*/, unscale /*?*/, clip /*?*/, gradients };
  enum Out {
    weight,
    remainder,       // ? what a 16-bit weight lacks of its precise value
    first_moment,    // ?
    second_moment,   // ?
    step_count,      // ?
    moment_scales,   // ? [blocks, 2], for moments of 8 bits
    cast,            // ? the new weight again, in a narrower dtype
    final_gradient,  // ?
    outputs_each,
  };
  static constexpr Traits traits{.is_pure = false, .has_free_dtypes = false};

  UpdateOp op = UpdateOp::assign;
  UpdateSettings settings = {};

  MANTISSA_HOST static std::size_t parameters(Operands in) { return in.size() - gradients; }
  MANTISSA_HOST static Operands state_of(std::size_t parameter, Operands out) {
    return {out.begin() + parameter * outputs_each, outputs_each};
  }

  std::string name(const char* /*user*/, Operands /*out*/, Operands /*in*/) const {
    return name_among({"sgd", "adam", "adamw", "assign"}, op);
  }
  bool operator==(const Update&) const = default;
};

}  // namespace kind

/// Gradient descent, with momentum and weight decay.
struct SgdRule {
  double learning_rate, momentum, decay;
  bool nesterov;

  MANTISSA_SHARED SgdRule(const UpdateSettings& settings, double lr)
      : learning_rate(lr), momentum(settings.momentum), decay(settings.decay), nesterov(settings.nesterov) {}

  template <class T>
  MANTISSA_SHARED void apply(T& weight, T grad, T& velocity, T& /*unused*/) const {
    if (decay != 0) grad = saturated(grad + decay * weight, grad);
    if (momentum != 0) {
      velocity = saturated(momentum * velocity + grad, grad);
      grad = nesterov ? saturated(grad + momentum * velocity, grad) : velocity;
    }
    weight = weight - learning_rate * grad;
  }
};

/// Adam adds the weight decay to the gradient, and AdamW shrinks the weight.
struct AdamRule {
  double beta1, beta2, eps, decay, shrink, step_size, root_correction, step;

  // The moments start at zero, so after t steps they are too small by the factors 1 - beta^t.
  MANTISSA_SHARED AdamRule(const UpdateSettings& settings, double lr, double t, bool decoupled)
      : beta1(settings.beta1),
        beta2(settings.beta2),
        eps(settings.eps),
        decay(decoupled ? 0 : settings.decay),
        shrink(decoupled ? 1 - lr * settings.decay : 1),
        step_size(lr / (1 - ::pow(beta1, t))),
        root_correction(1 / ::sqrt(1 - ::pow(beta2, t))),
        step(t) {}

  template <class T>
  MANTISSA_SHARED void apply(T& weight, T grad, T& mean, T& mean_square) const {
    if (decay != 0) grad = saturated(grad + decay * weight, grad);
    grad = with_finite_square(grad);  // an infinite mean square would stop the weight for good
    // Running averages of the gradient and of its square. Their ratio makes a step of about the learning rate.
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

}  // namespace mantissa::detail
