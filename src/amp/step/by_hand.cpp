// A step in two halves, for a loop by hand: `Precision::backward`, and then `Precision::step` with no closure.
#include "../../autograd/ops/ops.h"
#include "step.h"

namespace mantissa {

using namespace detail;

void amp::Precision::backward(const Tensor& loss, const GradOptions& options) {
  refuse_in_recording("Precision::backward", "a call of backward", "return the loss to Precision::compile");
  const Bookkeeping bookkeeping;
  array_of(loss, "Precision::backward");
  if (state_->fp8 && state_->pending.is_empty()) state_->fp8->forget_pending();
  const Tensor value = sum(loss.detach().to(compute_type(loss.dtype())));
  std::vector<Keeper> reached;

  {
    const WithGrad with_grad;
    const ObservedBy watch(bookkeeping.previous().observer);
    const AtPlace here(bookkeeping.previous().place);
    const LossBackward loss_backward(state_->fp8.get());
    LossScale* scale = state_->loss_scale();
    detail::backward(scale ? scale->scaled(loss) : loss, options, [&](const Keeper& keeper, Tensor gradient) {
      reached.push_back(keeper);
      // A second backward is a second micro-batch, and those are summed in at least f32.
      if (keeper->grad.defined()) keeper->grad = keeper->grad.to(compute_type(keeper->grad.dtype()));
      store_gradient(keeper, unscaled(std::move(gradient), scale));
    });
  }
  state_->pending.add(value, reached);
}

Tensor detail::unscaled(Tensor gradient, const LossScale* scale) {
  const DType wide = compute_type(gradient.dtype());
  return scale ? gradient.to(wide) * (1 / scale->value()).to(wide).to(gradient.device()) : std::move(gradient);
}

amp::StepReport amp::Precision::step(const Optimizers& optimizers, const StepOptions& options) {
  refuse_in_recording(step_op, "a step inside a function", "use Precision::compile");
  return on_all_ranks(*state_, [&] { return Step(*state_, optimizers, options).run_by_hand(); });
}

amp::StepReport Step::run_by_hand() {
  if (dynamic_cast<optim::ClosureOptimizer*>(optimizers_.front())) {
    fail(step_op, OptimizerAccess::name(*optimizers_.front()),
         " evaluates the loss itself, so it needs step(optimizer, closure)");
  }
  if (!options_.micro_batches.empty()) fail(step_op, "micro_batches needs a closure; by hand, call backward for each");
  Gradients gradients = start_gradients();
  gradients.loss = precision_.pending.take(parameters_);
  if (!gradients.loss.defined()) {
    fail(step_op, "there is no closure, so precision.backward(loss) must come first, and reach these parameters");
  }
  if (precision_.fp8) gradients.saturated = precision_.fp8->saturated();
  if (precision_.replicas) return check_and_update(evaluate([&] { return average_over_ranks(gradients, nullptr); }));
  gradients.norm = rescale_gradients(step_op, parameters_);
  return check_and_update(gradients);
}

}  // namespace mantissa
