#pragma once

#include "../optim/optimizer.h"

namespace mantissa::detail {
struct ScalerState;
struct ScalerAccess;
}  // namespace mantissa::detail

namespace mantissa::amp {

/// Options of `GradScaler`.
struct GradScalerOptions {
  double init_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  std::int64_t growth_interval = 2000;  ///< clean steps in a row before the scale grows
  std::int64_t hysteresis = 1;          ///< overflows in a row before it backs off
  double min_scale = 0x1p-14;
  double max_scale = 0x1p32;
  bool dynamic = true;  ///< false keeps the scale fixed; steps that overflow are still skipped
  bool enabled = true;  ///< false makes the scaler do nothing but call the optimizer
};

/// Small gradients vanish in f16. Multiplying the loss by a large scale multiplies them all, and dividing them in f32
/// afterwards undoes it. The scaler keeps the scale as high as it can: it halves it, and skips the step, when a
/// gradient overflows, and doubles it after a long run without that.
///
/// Each step calls `scale(loss).backward()`, optionally `unscale`, then `step` for each optimizer, and then `update`.
/// Copies of a scaler share their state.
class GradScaler {
 public:
  explicit GradScaler(const GradScalerOptions& options = {});

  /// The loss times the scale, in at least f32.
  Tensor scale(const Tensor& loss);
  /// Divides the optimizer's gradients by the scale, for clipping or a look at them. f16 gradients become f32.
  void unscale(optim::Optimizer& optimizer);
  /// Unscales if that is still to do, and updates if the loss and the gradients are finite.
  void step(optim::Optimizer& optimizer);
  /// Adjusts the scale. A loss that is not finite leaves it alone. After 100 skipped steps in a row, it throws.
  void update();

  /// The current scale, or 1 if the scaler is disabled.
  double get_scale() const;
  bool is_enabled() const;

  /// `scale`, `growth_factor`, `backoff_factor`, `growth_interval` and `_growth_tracker`, and with a hysteresis above 1
  /// `_hysteresis_tracker`. Empty if the scaler is disabled.
  StateDict state_dict() const;
  /// Restores them all, or on an error none.
  void load_state_dict(const StateDict& state);

 private:
  friend struct detail::ScalerAccess;
  std::shared_ptr<detail::ScalerState> state_;
};

}  // namespace mantissa::amp
