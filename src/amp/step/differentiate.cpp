// The first half of a step: from the user's closure to the gradients and their norm.
#include "../../autograd/ops/creation.h"
#include "../../autograd/ops/ops.h"
#include "step.h"

namespace mantissa::detail {
namespace {

/// A result without its history, and copied if it is a view of a weight, which the update is about to change.
Tensor kept(const Tensor& result) {
  return array_of(result).storage()->is_weight ? clone(result.detach()) : result.detach();
}

}  // namespace

// A batch that is too large for memory can come as several micro-batches, whose weighted gradients add up. Usually
// there is one, with a weight of 1.
Gradients Step::differentiate(const Closure& closure) {
  Gradients gradients = start_gradients();
  for (const Tensor& parameter : parameters_) parameter.zero_grad();
  statistics_ = {};
  std::vector<Tensor> outputs;
  const std::vector<double>& weights = options_.micro_batches;
  const double total = total_weight();
  double used = 0;
  for (std::size_t i = 0; i < std::max<std::size_t>(weights.size(), 1); ++i) {
    const double weight = weights.empty() ? 1 : weights[i];
    const WithGrad with_grad;
    Tensor loss = weight > 0 ? forward(closure, static_cast<std::int64_t>(i), outputs) : Tensor();
    if (!loss.defined()) continue;
    check_loss(loss, used == 0);
    loss_dtype_ = loss.dtype();
    used_weight_ = (used += weight) / total;
    if (loss.dim() > 0) loss = reshape(loss, {});
    if (weight != total) loss = loss.to(compute_type(loss.dtype())) * (weight / total);
    gradients.loss = gradients.loss.defined() ? gradients.loss + loss.detach() : kept(loss);
    backward(loss, i + 1 >= weights.size());
  }
  if (!outputs.empty()) gradients.outputs = std::make_shared<std::vector<Tensor>>(std::move(outputs));
  gradients.saturated = fp8_.take_saturated();
  if (precision_.replicas) return average_over_ranks(std::move(gradients), scale_);
  if (!gradients.loss.defined()) return gradients;

  gradients.norm = unscaled_norm();
  if (used != total) {  // some micro-batches had no loss, so the others weigh more
    gradients.loss = gradients.loss * (total / used);
    gradients.norm =
        rescale_gradients(step_op, parameters_, full({}, total / used, DType::f64, gradients.loss.device()));
  }
  return gradients;
}

/// Runs the closure under the mode's policy, and returns its loss, if it has one.
Tensor Step::forward(const Closure& closure, std::int64_t index, std::vector<Tensor>& outputs) {
  const std::vector<Tensor> results = [&] {
    Place start_of_model;
    const AtPlace here(&start_of_model);
    const ObservedBy watch(observer_);
    const amp::Autocast autocast(precision_.context);  // from here on, each op's OpScope finds this policy
    const Scoped pending(thread_state().statistics, &statistics_);
    return closure(index);
  }();
  for (std::size_t i = 1; i < results.size(); ++i)
    outputs.push_back(results[i].defined() ? kept(results[i]) : Tensor());
  if (!results.empty() && results[0].defined()) return results[0];
  refuse_in_recording("Precision::compile", "a closure that returns no loss",
                      "decide before the call, and leave the call out");
  return {};
}

/// Backward from the scaled loss. The optimizers' gradients stay scaled for now, and any others are unscaled at once.
void Step::backward(const Tensor& loss, bool is_last) {
  const ObservedBy watch(observer_);
  const LossBackward loss_backward(precision_.fp8.get());
  const auto store = [this](const Keeper& keeper, Tensor gradient) {
    // Micro-batches are summed in at least f32: in bf16, the sum of 1000 equal terms would stop growing at the 256th.
    if (options_.micro_batches.size() > 1) gradient = gradient.to(compute_type(gradient.dtype()));
    is_ours(keeper) ? store_gradient(keeper, std::move(gradient))
                    : store_other_(keeper, unscaled(std::move(gradient), scale_));
  };
  const Tensor scaled = scale_ ? scale_->scaled(loss) : loss;
  if (precision_.replicas && is_last) return precision_.replicas->backward(share(true, scale_), scaled, store);
  detail::backward(scaled, {}, store);
}

/// Usually the gradients are only measured here, and the update divides them by the scale in its own pass over memory.
Tensor Step::unscaled_norm() {
  if (!scale_) return rescale_gradients(step_op, parameters_);  // with no factor, that only measures them
  if (!update_unscales_ || used_weight_ != 1) return scale_->unscale(parameters_);
  widen_gradients(parameters_);
  factors_.unscale = 1.0 / scale_->value();
  return norm_if_rescaled(step_op, parameters_, factors_.unscale);
}

}  // namespace mantissa::detail
