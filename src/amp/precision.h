// A Precision is the one object that a training loop needs: it converts the model, and takes each step.
#pragma once

#include "../autograd/grad.h"
#include "../nn/module.h"
#include "autocast.h"
#include "nested.h"
#include "step/compiled.h"

namespace mantissa::detail {
struct PrecisionAccess;
struct PrecisionState;

/// A closure as the library takes it: from the index of a micro-batch to the loss, and then any other tensors.
using Closure = std::function<std::vector<Tensor>(std::int64_t)>;
}  // namespace mantissa::detail

namespace mantissa::amp {

/// A precision, chosen by name, with all that training in it needs. Copies share their state.
class Precision {
 public:
  /// Takes fp64, fp32, tf32, fp16-mixed, bf16-mixed, fp16-true, bf16-true, fp8-mixed, fp8-block, nvfp4, or an alias;
  /// or a simulated format: mxfp8, mxfp8-round-up, mxfp4, or one such as e5m3. It touches no device.
  explicit Precision(const std::string& mode, const PrecisionOptions& options = {});

  /// The mode's main name.
  const std::string& name() const;

  /// The dtype that matrix products return.
  DType compute_dtype() const;

  /// Converts parameters in place to the dtype of the mode's weights, and buffers to at least f32. Weights that come
  /// from another mode bring all the precision that they had there.
  void setup(nn::Module& model);
  void setup(const std::vector<Tensor>& parameters);

  /// Releases what `setup` was given. 16-bit weights go back to f32 with their precise values; nothing is narrowed.
  void teardown();
  /// Copies of the model's weights at their most precise: in at least f32, or rounded once to `dtype`.
  StateDict export_weights(const nn::Module& model, std::optional<DType> dtype = {}) const;

  /// Casts the floating tensors in a tensor, vector, tuple or map, however nested, to `compute_dtype()`.
  template <class T = std::vector<Tensor>>
  T convert_input(T value) const {
    detail::for_each_tensor_in(value,
                               [&](const Tensor& t) { return is_floating(t.dtype()) ? t.to(compute_dtype()) : t; });
    return value;
  }
  /// Widens them to at least f32.
  template <class T = std::vector<Tensor>>
  T convert_output(T value) const {
    detail::for_each_tensor_in(
        value, [](const Tensor& t) { return is_floating(t.dtype()) ? t.to(promote_types(t.dtype(), DType::f32)) : t; });
    return value;
  }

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

  /// The same step as a function of the closure's tensors, which is recorded once for each shape, dtype and mode, and
  /// then replayed. The closure's C++ code runs only while it is recorded, so pass whatever changes as a tensor.
  /// With `micro_batches`, the closure takes the index before the tensors.
  template <class Closure>
  CompiledStep<Closure> compile(const Optimizers& optimizers, Closure closure, const StepOptions& options = {}) const {
    return {*this, optimizers, std::move(closure), options};
  }

  /// The first half of a step by hand: backward through the scaled loss. The gradients that it adds are unscaled.
  void backward(const Tensor& loss, const GradOptions& options = {});
  /// The second half: checks, clips, updates and adjusts the scale. It leaves clearing the gradients to you.
  StepReport step(const Optimizers& optimizers, const StepOptions& options = {});

  /// The current loss scale, or 1.
  double scale() const;
  /// The scaler's state, or FP8's scales and histories. It is empty in the other modes.
  StateDict state_dict() const;
  /// Restores it. State that this mode has no use for is dropped with a warning.
  void load_state_dict(const StateDict& state);

 private:
  friend struct detail::PrecisionAccess;
  StepReport run(const Optimizers& optimizers, const detail::Closure& closure, const StepOptions& options);

  std::shared_ptr<detail::PrecisionState> state_;
};

/// Makes every op in a module run in one dtype, in any mode but fp64, whenever the module is called. With no dtype, it
/// follows its caller again. Pin before `setup`, which then leaves the weights of a module pinned to f32 in f32.
void pin(nn::Module& module, std::optional<DType> dtype);

}  // namespace mantissa::amp
