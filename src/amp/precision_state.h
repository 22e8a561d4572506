// What a Precision is a handle to.
#pragma once

#include <set>

#include "../tensor/backend.h"
#include "../tensor/element.h"
#include "recipes/fp8.h"
#include "scaler_state.h"
#include "step/pending_losses.h"
#include "step/replicas.h"

namespace mantissa::detail {

class RecipePolicy;

struct Mode {
  std::string name;
  std::vector<std::string> aliases;
  DType weights;
  DType activations;  // what matrix products return
  Feature needs;
};

struct PrecisionState {
  /// Takes on a mode, with all that comes with it.
  void enter(const Mode& wanted);
  /// The mode's forward context, with these places in f32.
  amp::AutocastState context_keeping(const std::vector<std::string>& places) const;
  /// The policy of `context`, if that follows a recipe.
  const RecipePolicy* recipe() const;
  /// Makes sure that `device` has the mode, or falls back to fp32 if the options allow.
  void fit(const char* op, Device device);
  /// Whether a parameter has the dtype that the mode wants for it.
  bool fits(const Tensor& parameter) const;
  /// After a step, warns once of options that it had no use for.
  void warn_of_unused_options(const char* op, const std::vector<Tensor>& parameters);
  /// The loss scale, or null if the mode has none.
  LossScale* loss_scale() const {
    return scaler && scaler->is_enabled() ? &ScalerAccess::state(*scaler).scale : nullptr;
  }

  amp::PrecisionOptions options;
  const Mode* mode = nullptr;
  std::string name = {};
  amp::AutocastState context = {};
  std::optional<amp::GradScaler> scaler = {};
  std::shared_ptr<Fp8State> fp8 = {};
  std::vector<Tensor> held = {};  // what `setup` was given
  std::set<const TensorState*> is_held = {};
  std::shared_ptr<Replicas> replicas = {};
  SkipStreak streak = {};
  bool warned_of_no_fp8 = false;
  bool checked_keep_list = false;
  PendingLosses pending = {};
  SharedVerdict shared_verdict = {};
};

struct PrecisionAccess {
  static const std::shared_ptr<PrecisionState>& state(const amp::Precision& precision) { return precision.state_; }
};

/// Warns of each pinned module that has never been called, although one of its tensors `is_trained`.
void warn_of_bypassed_pins(const std::function<bool(const Tensor&)>& is_trained);

/// Converts a parameter or buffer to `target`, in a mode whose weights are `usual`.
void prepare_weight(const Tensor& tensor, DType target, DType usual, const amp::PrecisionOptions& options);

}  // namespace mantissa::detail
