// What a step checks, and looks up, about its optimizers, its options and its loss.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "../../autograd/ops/ops.h"
#include "../../optim/first_order.h"
#include "step.h"

namespace mantissa::detail {

Step::Step(PrecisionState& precision, const amp::Optimizers& optimizers, const amp::StepOptions& options)
    : precision_(precision), optimizers_(optimizers.list_), options_(options), scale_(prepare()) {}

LossScale* Step::prepare() {
  const Unrecorded at_once;
  if (optimizers_.empty() || std::ranges::count(optimizers_, nullptr) > 0) fail(step_op, "got no optimizer");
  for (optim::Optimizer* optimizer : optimizers_) {
    if (optimizers_.size() > 1 && dynamic_cast<optim::ClosureOptimizer*>(optimizer)) {
      fail(step_op, OptimizerAccess::name(*optimizer), " evaluates the loss itself, so it cannot share a step");
    }
    parameters_.insert(parameters_.end(), optimizer->parameters().begin(), optimizer->parameters().end());
  }
  const Device device = parameters_.front().device();
  backend(device).poll();
  precision_.fit(step_op, device);
  sorted_.reserve(parameters_.size());
  for (const Tensor& parameter : parameters_) {
    if (!precision_.fits(parameter)) {
      fail(step_op, "parameter ", sorted_.size(), " is ", array_of(parameter), ", but ", precision_.mode->name,
           " keeps its weights in ", precision_.mode->weights, ": call setup(model) first");
    }
    if (precision_.fp8) precision_.fp8->bind(std::to_string(sorted_.size()), parameter);  // if setup never saw it
    sorted_.push_back(&state_of(parameter));
  }
  std::ranges::sort(sorted_);
  if (std::ranges::adjacent_find(sorted_) != sorted_.end()) fail(step_op, "a parameter is in two of the optimizers");

  if (std::isnan(options_.clip_norm) || std::isnan(options_.clip_value)) fail(step_op, "a clipping limit is NaN");
  for (const double weight : options_.micro_batches) {
    if (!(weight >= 0) || std::isinf(weight)) {
      fail(step_op, "a micro-batch's weight must be finite and not negative, but is ", weight);
    }
  }
  auto can_unscale = [&](optim::Optimizer* optimizer) {  // a sharded one would do only its part of whole gradients
    return dynamic_cast<FusedOptimizer*>(optimizer) && !OptimizerAccess::has_own_schedule(optimizer) &&
           OptimizerAccess::is_sharded(optimizer) == OptimizerAccess::is_sharded(optimizers_.front());
  };
  update_unscales_ =
      std::ranges::all_of(optimizers_, can_unscale) && !options_.on_gradients && options_.clip_value <= 0;
  return precision_.loss_scale();
}

void Step::check_loss(const Tensor& loss, bool is_first) const {
  if (loss.numel() != 1)
    fail(step_op, "the loss must be one value, but is ", array_of(loss), ": reduce it with mean or sum");
  if (!loss.requires_grad()) {
    fail(step_op,
         "the loss has no history: it depends on no parameter, was computed under NoGrad, or comes from a gradient "
         "that was taken without {.create_graph = true}");
  }
  if (is_first && std::ranges::any_of(parameters_, [](const Tensor& p) { return p.grad().defined(); })) {
    fail(step_op,
         "the closure has called backward itself: it should only return the loss, which step has to scale first");
  }
}

double Step::total_weight() const {
  const std::vector<double>& weights = options_.micro_batches;
  return weights.empty() ? 1 : std::accumulate(weights.begin(), weights.end(), 0.0);
}

bool Step::is_ours(const Keeper& tensor) const { return std::ranges::binary_search(sorted_, tensor.get()); }

Gradients Step::start_gradients() const {
  return {.scale = scale_ ? clone(scale_->value_on(parameters_.front().device())) : Tensor()};
}

}  // namespace mantissa::detail
