// The numbers behind GradScaler and Precision. They are 0-d tensors, and every decision is a `where`, so that a step
// never has to wait for the device to learn whether it overflowed.
#pragma once

#include "scaler.h"

namespace mantissa::detail {

/// What went wrong in a step, if anything.
struct Verdict {
  Tensor loss_finite = {};
  Tensor apply = {};  ///< the loss and every gradient are finite
};

class LossScale {
 public:
  explicit LossScale(const amp::GradScalerOptions& options);

  Tensor scaled(const Tensor& loss);
  /// Divides the gradients by the scale, and returns their norm.
  Tensor unscale(const std::vector<Tensor>& parameters) const;
  /// The rule at the end of a step.
  void adjust(const Verdict& verdict);
  /// Lowers the scale at once, for another try at the same point. Returns false if it can go no lower.
  bool back_off();

  const Tensor& value() const { return scale_; }
  /// The same, after moving all the state to `device`.
  const Tensor& value_on(Device device);
  const amp::GradScalerOptions& options() const { return options_; }
  StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

 private:
  amp::GradScalerOptions options_;
  Tensor scale_;
  Tensor clean_steps_;  // in a row, since the scale last grew
  Tensor overflows_;    // in a row
};

/// Turns a run that has stopped learning into an error.
class SkipStreak {
 public:
  /// Counts a step, and fails if it is the 100th in a row to be skipped.
  void count(const char* op, const Verdict& verdict);

 private:
  Tensor skips_;
};

/// What a GradScaler is a handle to.
struct ScalerState {
  explicit ScalerState(const amp::GradScalerOptions& options) : scale(options) {}

  struct Unscaled {
    const optim::Optimizer* optimizer;
    Tensor apply;
    bool stepped = false;
  };

  LossScale scale;
  SkipStreak streak;
  // Since the last update:
  Tensor loss_finite;
  std::vector<Unscaled> unscaled;
};

struct ScalerAccess {
  static ScalerState& state(const amp::GradScaler& scaler) { return *scaler.state_; }
};

}  // namespace mantissa::detail
