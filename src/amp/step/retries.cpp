// The step of an optimizer that evaluates the loss many times, such as LBFGS. It never learns of the loss scale: an
// evaluation that overflows is repeated at a lower one. The report is that of the first, or of the one that spoiled the
// step.
#include "../../autograd/ops/creation.h"
#include "../../autograd/ops/ops.h"
#include "../../tensor/generator.h"
#include "../recipes/recipe_policy.h"
#include "step.h"

namespace mantissa::detail {

amp::StepReport Step::run_with_retries(optim::ClosureOptimizer& optimizer, const Differentiate& differentiate) {
  constexpr int most_retries = 24;
  const Array random_state = save_generator();
  std::optional<amp::StepReport> first;
  PendingStatistics first_statistics;
  amp::StepReport latest;
  auto evaluate_and_check = [&] {
    Gradients gradients = evaluate(differentiate);
    if (!gradients.loss.defined()) return report(gradients, {});
    const Verdict verdict = check(gradients);
    clip(gradients);
    return report(gradients, verdict);
  };
  const bool applied = OptimizerAccess::step_with(optimizer, [&] {
    const Tensor scale_before = scale_ ? clone(scale_->value()) : Tensor();
    for (int retry = 0;; ++retry) {
      restore_generator(random_state);
      if (precision_.fp8) precision_.fp8->repeat_scales();
      latest = evaluate_and_check();
      if (latest.skip_reason() != amp::SkipReason::overflow || !scale_) break;
      if (retry < most_retries && scale_->back_off()) continue;
      scale_->value().copy_(scale_before);  // no scale helped, so this says nothing about the one that the run needs
      break;
    }
    if (!first) {
      first = latest;
      first_statistics = statistics_;
    }
    if (!latest.gradients_.loss.defined()) return Evaluation{};
    const DType narrowest = precision_.fp8                            ? DType::f8e4m3
                            : precision_.mode->needs == Feature::tf32 ? DType::f16
                                                                      : precision_.mode->activations;
    const double epsilon = precision_.recipe() ? precision_.recipe()->coarsest_epsilon() : finfo(narrowest).eps;
    return Evaluation{latest.loss(), latest.applied(), finfo(loss_dtype_).eps, epsilon, latest.saturated() > 0};
  });

  statistics_ = first_statistics;
  amp::StepReport result = applied ? first.value_or(latest) : latest;
  if (!result.gradients_.loss.defined()) return report(result.gradients_, {});
  if (!applied) result.verdict_.applies = zeros_like(result.verdict_.applies);
  commit(result.verdict_);
  return result;
}

}  // namespace mantissa::detail
