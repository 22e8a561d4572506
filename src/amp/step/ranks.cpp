// Where a step meets its copies in other processes. In a process that is alone, there are no `replicas`.
#include <algorithm>

#include "../../optim/first_order.h"
#include "step.h"

namespace mantissa::detail {

bool is_all_kernels(const std::vector<optim::Optimizer*>& optimizers, const amp::StepOptions& options) {
  auto is_fused = [](optim::Optimizer* optimizer) { return dynamic_cast<FusedOptimizer*>(optimizer) != nullptr; };
  // A schedule could be recorded, but before any rank updates its share, all must know that no schedule has thrown.
  if (std::ranges::any_of(optimizers, OptimizerAccess::is_sharded) &&
      std::ranges::any_of(optimizers, OptimizerAccess::has_own_schedule))
    return false;
  return !options.on_gradients && std::ranges::all_of(optimizers, is_fused);
}

amp::StepReport on_all_ranks(const PrecisionState& precision, const std::function<amp::StepReport()>& step) {
  amp::StepReport report;
  if (const std::shared_ptr<Replicas> replicas = precision.replicas) {
    replicas->take_step([&] { report = step(); });
  } else {
    report = step();
  }
  return announce_step(std::move(report));
}

// An inf on one rank reaches all through the sum of the gradients, so they all skip.
Gradients Step::evaluate(const Differentiate& differentiate) {
  if (!precision_.replicas || recorder()) return differentiate();
  Gradients gradients;
  precision_.replicas->evaluate(precision_, optimizers_, options_, [&] { gradients = differentiate(); });
  return gradients;
}

Share Step::share(bool has_loss, const LossScale* scale) {
  return {statistics_, has_loss, total_weight(), used_weight_, scale ? scale->value() : Tensor(), !update_unscales_};
}

Gradients Step::average_over_ranks(Gradients gradients, const LossScale* scale) {
  factors_.unscale = precision_.replicas->average(share(gradients.loss.defined(), scale), gradients);
  if (!update_unscales_) factors_.apply(step_op, parameters_);
  return gradients;
}

}  // namespace mantissa::detail
