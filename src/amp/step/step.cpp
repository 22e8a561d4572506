#include "step.h"

#include "../../autograd/ops/ops.h"
#include "../../optim/clip.h"

namespace mantissa {

using namespace detail;

/// `Precision::step` calls this, once it has wrapped the user's closure.
amp::StepReport amp::Precision::run(const Optimizers& optimizers, const Closure& closure, const StepOptions& options) {
  refuse_in_recording(step_op, "a step inside a function", "use Precision::compile");
  return on_all_ranks(*state_, [&] {
    Step step(*state_, optimizers, options);
    return step.run([&] { return step.differentiate(closure); });
  });
}

amp::StepReport Step::run(const Differentiate& differentiate) {
  fp8_.begin();
  // LBFGS asks for many losses in one step, so it drives the step itself.
  if (auto* evaluating = dynamic_cast<optim::ClosureOptimizer*>(optimizers_.front()))
    return run_with_retries(*evaluating, differentiate);
  return check_and_update(evaluate(differentiate));
}

amp::StepReport Step::check_and_update(Gradients gradients) {
  if (!gradients.loss.defined()) return report(gradients, {});  // the closure has asked for a skip
  const Verdict verdict = check(gradients);
  clip(gradients);
  const auto update = [&](const Replicas::Confirm& confirm) { update_if(verdict.applies, confirm); };
  precision_.replicas ? precision_.replicas->update(update) : update({});
  commit(verdict);
  return report(gradients, verdict);
}

/// The overflow check. One inf or NaN among the gradients makes their norm not finite, so one number tells of them all.
Verdict Step::check(Gradients& gradients) const {
  if (!gradients.norm.defined()) fail(step_op, "the loss depends on none of the optimizer's parameters");
  const Device device = gradients.norm.device();
  // An error in a kernel on a GPU, which the host has yet to hear of, counts like a loss that is not finite.
  const Tensor loss_finite = both(isfinite(gradients.loss).to(device), device_is_healthy(device));
  if (options_.on_gradients) {  // the user's function may change the gradients, so they are measured again
    options_.on_gradients();
    gradients.norm = optim::clip_grad_norm(parameters_, 0).to(device);
  }
  return {loss_finite, loss_finite && isfinite(gradients.norm)};
}

void Step::clip(const Gradients& gradients) {
  Tensor norm = gradients.norm;
  if (options_.clip_value > 0) {
    optim::clip_grad_value(parameters_, options_.clip_value);
    if (options_.clip_norm > 0) norm = rescale_gradients(step_op, parameters_);
  }
  factors_.clip = clipping_factor(norm, options_.clip_norm);
  if (!update_unscales_) factors_.apply(step_op, parameters_);
}

/// The skip. The update is launched either way, with `applies` as an operand, and its kernel does nothing if that is
/// false.
void Step::update_if(const Tensor& applies, const Replicas::Confirm& confirm) {
  try {
    OptimizerAccess::step_if(optimizers_, applies, factors_, confirm);
  } catch (...) {  // a schedule may throw, and the gradients that the user then reads must still be unscaled
    factors_.apply(step_op, parameters_);
    throw;
  }
}

/// All other state follows the verdict too: running statistics, FP8's scales, the loss scale and the count of skips.
void Step::commit(const Verdict& verdict) {
  statistics_.commit(verdict.applies);
  precision_.warn_of_unused_options(step_op, parameters_);
  fp8_.commit(verdict.applies);
  const Verdict shared = precision_.shared_verdict.join(verdict, options_.adjust_scale);
  if (!options_.adjust_scale) return;  // another optimizer's step follows, which will adjust the scale for both
  if (scale_) scale_->adjust(shared);
  precision_.streak.count(step_op, shared);
}

}  // namespace mantissa
