// FP8 training. An FP8 format spans few orders of magnitude, so each operand of each linear layer has a scale of its
// own, which puts its largest magnitude, its amax, at the top of the format.
#pragma once

#include <mutex>

#include "../autograd/quantizer.h"
#include "precision.h"

namespace mantissa::detail {

/// The scales and histories of all layers, and what the current step has seen.
class Fp8State : public std::enable_shared_from_this<Fp8State> {
 public:
  explicit Fp8State(const amp::Fp8Options& options);

  /// Gives a weight a history under `name`, unless it has one. Any other weight is scaled by its current amax.
  void bind(const std::string& name, const Tensor& weight);
  void unbind_all();
  std::shared_ptr<Quantizer> quantizer(const Tensor& weight);

  /// While this is on, each layer that backward passes through leaves its amaxes pending. Evaluation leaves none.
  bool collecting = false;
  /// Records the pending amaxes and updates the scales, if `apply` holds.
  void commit(const Tensor& apply);
  /// How many values have saturated since the last call, if any product has run.
  Tensor take_saturated() { return std::exchange(saturated_, {}); }
  void forget_pending();
  /// Forgets that, and all else about the step.
  void discard();
  /// Whether any FP8 product has run since the last commit or discard.
  bool was_used() const { return used_; }

  /// Starts one of a step's several evaluations. Each operand gets the scale that the one in its place got in the
  /// first.
  void repeat_scales();

  StateDict state_dict() const;
  /// Checks `state`, and returns the action that loads it.
  std::function<void()> prepare_load(const StateDict& state);

 private:
  class Use;

  /// One weight's state, with a row for each Role.
  struct Layer {
    Tensor history;                           // f32 [3, length], the newest first; zeros are empty
    Tensor scale;                             // f32 [3]
    std::optional<std::uint64_t> loads = {};  // how often the weight had been loaded when this state last fitted it
    std::array<Tensor, 3> pending = {};
  };

  Layer* layer_of(const Tensor& weight);
  void refresh(Layer& layer, const Tensor& weight) const;
  DType format(Role role) const;
  Tensor scale_for(const Tensor& amax, const Operand& limit, const Operand& otherwise) const;
  Tensor choose_scale(Layer* layer, Role role, const Array& values);

  amp::Fp8Options options_;
  mutable std::mutex mutex_;  // threads may evaluate one model together
  std::map<std::string, Layer> layers_;
  std::vector<std::pair<std::string, Tensor>> weights_;
  Tensor saturated_;
  bool used_ = false;

  struct Repeat {
    const Layer* layer;
    Role role;
    Tensor scale;
  };
  int evaluations_ = 0;
  std::size_t next_repeat_ = 0;
  std::vector<Repeat> repeats_;
};

}  // namespace mantissa::detail
