// FP8 training. An FP8 format spans few orders of magnitude, so each operand of each linear layer has a scale of its
// own, which puts its largest magnitude, its amax, at the top of the format.
#pragma once

#include <mutex>
#include <set>

#include "../../autograd/policy/quantizer.h"
#include "../precision.h"

namespace mantissa::detail {

/// The scales and histories of all layers, and what the current step has seen.
class Fp8State : public std::enable_shared_from_this<Fp8State> {
 public:
  explicit Fp8State(const amp::Fp8Options& options);

  /// Gives a weight a history under `name`, unless it has one. Any other weight is scaled by its current amax.
  void bind(const std::string& name, const Tensor& weight);
  void unbind_all();
  std::shared_ptr<Quantizer> quantizer(const Tensor& weight);

  /// One weight's state, with a row for each Role.
  struct Layer {
    Tensor history;                           // f32 [3, length], the newest first; zeros are empty
    Tensor scale;                             // f32 [3]
    std::optional<std::uint64_t> loads = {};  // how often the weight had been loaded when this state last fitted it
  };

  /// What the current step has seen.
  struct Seen {
    struct Repeat {
      const Layer* layer;
      Role role;
      Tensor scale;
    };

    bool any_product = false;
    std::vector<std::pair<Layer*, std::array<Tensor, 3>>> amaxes = {};
    std::vector<Tensor> saturated = {};  ///< counts, which are added up only when they are needed
    // In a step with several evaluations, each operand gets the scale that the one in its place got in the first.
    int evaluations = 0;
    std::size_t next_repeat = 0;
    std::vector<Repeat> repeats = {};
  };
  Seen seen;

  /// While this is on, each layer that backward passes through leaves its amaxes in `seen`. Evaluation leaves none.
  bool collecting = false;
  /// How many values have been too large for their scales, if any product has run.
  Tensor saturated();
  /// Records those amaxes and updates the scales, if `apply` holds.
  void commit(const Tensor& apply);
  std::size_t bound_count() const { return weights_.size(); }
  /// Whether a bound weight has been in a product.
  bool has_history(std::size_t weight) const;
  /// The three amaxes that the step has seen for a bound weight, which can be replaced. They are undefined for none.
  std::array<Tensor, 3>& seen_amaxes(std::size_t weight);
  /// Forgets the amaxes, or all about the step.
  void forget_pending();
  void discard();
  /// Starts one of a step's several evaluations.
  void repeat_scales();

  StateDict state_dict() const;
  /// Checks `state`, and returns the action that loads it.
  std::function<void()> prepare_load(const StateDict& state);

 private:
  class Use;

  Layer* layer_of(const Tensor& weight);
  std::array<Tensor, 3>& amaxes_of(Layer* layer);
  void refresh(Layer& layer, const Tensor& weight) const;
  DType format(Role role) const;
  /// Where a scale puts the amax.
  double target(Role role) const;

  /// How an operand gets its scale: see `kind::Quantize`.
  struct Scaling {
    Tensor scale = {}, history = {};
    double headroom = 1;
  };
  Scaling choose_scale(Layer* layer, Role role);

  amp::Fp8Options options_;
  mutable std::mutex mutex_;  // threads may evaluate one model together
  std::map<std::string, Layer> layers_;
  std::vector<std::pair<std::string, Tensor>> weights_;
  // These find a weight among many. One that has moved to other storage since it was bound takes a search.
  std::set<const TensorState*> bound_;
  std::set<std::string> names_;
  std::map<const Storage*, std::size_t> by_storage_;
};

/// FP8's part in one training step. In any other mode the state is null, and this does nothing.
class Fp8Step {
 public:
  explicit Fp8Step(std::shared_ptr<Fp8State> state) : state_(std::move(state)) {}
  /// Discards whatever a skip or an exception has left.
  ~Fp8Step() { begin(); }
  Fp8Step(const Fp8Step&) = delete;
  Fp8Step& operator=(const Fp8Step&) = delete;

  void begin() const {
    if (state_) state_->discard();
  }
  /// How many values have been too large for their scales since this was last asked.
  Tensor take_saturated() const {
    if (!state_) return {};
    Tensor count = state_->saturated();
    state_->seen.saturated.clear();
    return count;
  }
  void commit(const Tensor& applies) const {
    if (state_) state_->commit(applies);
  }

 private:
  std::shared_ptr<Fp8State> state_;
};

/// While it lasts, a backward pass is that of the loss, whose gradients set FP8's scales. The state may be null.
class LossBackward {
 public:
  [[nodiscard]] explicit LossBackward(Fp8State* state) : collecting_(state ? state->collecting : unused_, true) {}

 private:
  bool unused_ = false;
  Scoped<bool> collecting_;
};

}  // namespace mantissa::detail
