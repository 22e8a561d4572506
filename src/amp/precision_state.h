// What a Precision is a handle to.
#pragma once

#include "loss_scale.h"
#include "precision.h"

namespace mantissa::detail {

struct Mode {
  std::string name;
  std::vector<std::string> aliases;
  DType weights;
  DType products;  // the dtype of matrix products
};

struct PrecisionState {
  const Mode& mode;
  amp::AutocastState context = {};
  std::optional<amp::GradScaler> scaler = {};
  SkipStreak streak = {};

  /// The loss scale, or null if the mode has none.
  LossScale* loss_scale() const {
    return scaler && scaler->is_enabled() ? &ScalerAccess::state(*scaler).scale : nullptr;
  }
};

}  // namespace mantissa::detail
