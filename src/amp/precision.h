#pragma once

#include <tuple>

#include "../nn/module.h"
#include "autocast.h"
#include "scaler.h"

namespace mantissa::detail {
struct PrecisionState;
class Step;

/// A closure as the library takes it: from the index of a micro-batch to the loss, and then any other tensors.
using Closure = std::function<std::vector<Tensor>(std::int64_t)>;

inline std::vector<Tensor> as_tensors(Tensor loss) { return {std::move(loss)}; }
inline std::vector<Tensor> as_tensors(std::vector<Tensor> tensors) { return tensors; }
inline std::vector<Tensor> as_tensors(std::nullopt_t /*none*/) { return {}; }
template <class Tuple>
requires requires { std::tuple_size<Tuple>::value; }
std::vector<Tensor> as_tensors(const Tuple& tuple) {
  return std::apply([](const auto&... tensors) { return std::vector<Tensor>{tensors...}; }, tuple);
}
template <class T>
std::vector<Tensor> as_tensors(const std::optional<T>& maybe) {
  return maybe ? as_tensors(*maybe) : std::vector<Tensor>();
}
}  // namespace mantissa::detail

namespace mantissa::amp {

/// Why a step changed nothing.
enum class SkipReason : std::uint8_t {
  none,             ///< it applied
  overflow,         ///< the loss was finite, but a gradient was not; a scaler lowers its scale
  non_finite_loss,  ///< the forward pass gave inf or NaN, which no scale can help
  no_loss,          ///< the closure returned no loss
};

/// Such as "non-finite loss".
std::string to_string(SkipReason reason);
std::ostream& operator<<(std::ostream& out, SkipReason reason);

/// What one step did. It keeps the values of its own step, and reads them from the device only when asked.
class StepReport {
 public:
  /// The unscaled loss before the update: for micro-batches their weighted mean, and NaN if there was none.
  double loss() const;
  /// Whether the weights were updated.
  bool applied() const { return skip_reason() == SkipReason::none; }
  SkipReason skip_reason() const;
  /// The loss scale that the step used, or 1.
  double scale() const;
  /// The L2 norm of the unscaled gradients, before clipping.
  double grad_norm() const;
  /// The tensors that the closure returned after the loss, without their history, for each micro-batch in turn.
  const std::vector<Tensor>& outputs() const { return outputs_; }

 private:
  friend class detail::Step;
  Tensor loss_, loss_finite_, applied_, scale_, grad_norm_;
  std::vector<Tensor> outputs_;
};

/// Options of `Precision::step`.
struct StepOptions {
  double clip_norm = 0;   ///< the limit on the L2 norm of all gradients; 0 or less is off
  double clip_value = 0;  ///< the limit on each gradient value, applied first; 0 or less is off
  /// The weight of each micro-batch, such as its number of items. The closure takes the micro-batch's index.
  std::vector<double> micro_batches = {};
  /// Sees the unscaled gradients before they are checked and clipped, and may change them.
  std::function<void()> on_gradients = {};
};

/// Options of `Precision`.
struct PrecisionOptions {
  /// Replaces the default scaler of an fp16 mode. In any other mode, an enabled one is an error.
  std::optional<GradScaler> scaler = {};
  std::vector<std::string> allow = {};  ///< as in `AutocastOptions`, for the modes that autocast
  std::vector<std::string> deny = {};
};

/// One optimizer, or several in braces that step together.
class Optimizers {
 public:
  template <std::derived_from<optim::Optimizer>... Each>
  Optimizers(Each&... each) : list_{&each...} {}

 private:
  friend class detail::Step;
  std::vector<optim::Optimizer*> list_;
};

/// A precision, chosen by name, with all that training in it needs. Copies share their state.
class Precision {
 public:
  /// Takes "fp64", "fp32", "fp16-mixed", "bf16-mixed", or one of their aliases.
  explicit Precision(const std::string& mode, const PrecisionOptions& options = {});

  /// The mode's main name.
  const std::string& name() const;

  /// Converts parameters and buffers in place to the dtype of the mode's weights.
  void setup(nn::Module& model);
  void setup(const std::vector<Tensor>& parameters);

  /// The scope in which the mode's forward passes run.
  [[nodiscard]] Autocast forward_context() const;

  /// One training step: clears the gradients, runs `closure` in the forward context, and then scales, runs backward,
  /// unscales, checks, clips, updates and adjusts the scale. If anything is not finite, no weight or state changes.
  /// The closure returns the loss, or a tuple or vector of tensors that starts with it, or no loss to skip the step.
  template <class Closure>
  requires std::invocable<Closure&> || std::invocable<Closure&, std::int64_t> StepReport
  step(const Optimizers& optimizers, Closure&& closure, const StepOptions& options = {}) {
    return run(
        optimizers,
        [&]([[maybe_unused]] std::int64_t index) {
          if constexpr (std::invocable<Closure&>) {
            return detail::as_tensors(closure());
          } else {
            return detail::as_tensors(closure(index));
          }
        },
        options);
  }

  /// The current loss scale, or 1.
  double scale() const;
  /// The scaler's state, which is empty where there is none.
  StateDict state_dict() const;
  /// Restores it. State that this mode has no use for is dropped with a warning.
  void load_state_dict(const StateDict& state);

 private:
  StepReport run(const Optimizers& optimizers, const detail::Closure& closure, const StepOptions& options);

  std::shared_ptr<detail::PrecisionState> state_;
};

}  // namespace mantissa::amp
