// One training step, from the closure to the adjusted scale.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <ostream>

#include "../autograd/creation.h"
#include "../autograd/op_scope.h"
#include "../autograd/ops.h"
#include "../autograd/statistics.h"
#include "../optim/clip.h"
#include "../optim/gradients.h"
#include "../tensor/element.h"
#include "../tensor/generator.h"
#include "precision_state.h"

namespace mantissa {
namespace detail {
namespace {

/// Backward from the scaled loss. Every gradient that it stores is unscaled at once, but for those that `waits` names.
void scaled_backward(PrecisionState& precision, const Tensor& loss, const GradOptions& options,
                     const std::function<bool(const std::shared_ptr<TensorState>&)>& waits) {
  bool unused = false;
  const Scoped collecting(precision.fp8 ? precision.fp8->collecting : unused, true);
  LossScale* scale = precision.loss_scale();
  backward(scale ? scale->scaled(loss) : loss, options,
           [&](const std::shared_ptr<TensorState>& keeper, const Tensor& gradient) {
             const DType wide = compute_type(gradient.dtype());
             return waits(keeper) || !scale ? gradient
                                            : gradient.to(wide) * (1 / scale->value()).to(wide).to(gradient.device());
           });
}

/// Forgets the losses whose gradients are gone.
void prune(std::vector<PrecisionState::Pending>& pending) {
  for (PrecisionState::Pending& backward : pending) {
    std::erase_if(backward.tensors, [](const auto& each) {
      const std::shared_ptr<TensorState> tensor = each.first.lock();
      return !tensor || tensor->clears != each.second;
    });
  }
  std::erase_if(pending, [](const PrecisionState::Pending& backward) { return backward.tensors.empty(); });
}

/// A result without its history, and copied if it is a view of a weight, which the update is about to change.
Tensor kept(const Tensor& result) {
  return array_of(result).storage()->is_weight ? clone(result.detach()) : result.detach();
}

}  // namespace

class Step {
 public:
  Step(PrecisionState& precision, const amp::Optimizers& optimizers, const amp::StepOptions& options)
      : precision_(precision), optimizers_(optimizers.list_), options_(options) {
    check_arguments();
    scale_ = precision.loss_scale();
  }

  ~Step() {
    if (precision_.fp8) precision_.fp8->discard();  // whatever a skip or an exception left
  }

  amp::StepReport run(const Closure& closure) {
    if (precision_.fp8) precision_.fp8->discard();
    auto* evaluating = dynamic_cast<optim::ClosureOptimizer*>(optimizers_.front());
    return finish(evaluating ? run_many_evaluations(*evaluating, closure) : update(evaluate(closure)));
  }

  /// The second half of a step, after `Precision::backward` has left unscaled gradients.
  amp::StepReport run_by_hand() {
    if (dynamic_cast<optim::ClosureOptimizer*>(optimizers_.front())) {
      fail(op, OptimizerAccess::name(*optimizers_.front()),
           " evaluates the loss itself, so it needs step(optimizer, closure)");
    }
    if (!options_.micro_batches.empty()) fail(op, "micro_batches needs a closure; by hand, call backward for each");
    amp::StepReport report = start_report();
    prune(precision_.pending);
    for (PrecisionState::Pending& backward : precision_.pending) {
      if (std::erase_if(backward.tensors, [&](const auto& each) { return is_ours(each.first.lock()); }) == 0) continue;
      report.loss_ = report.loss_.defined() ? report.loss_ + backward.loss : backward.loss;
    }
    if (!report.loss_.defined())
      fail(op, "there is no closure, so precision.backward(loss) must come first, and reach these parameters");
    check_and_clip(report, rescale_gradients(op, parameters_));
    return finish(update(report));
  }

 private:
  static constexpr const char* op = "Precision::step";

  bool is_ours(const std::shared_ptr<TensorState>& tensor) const {
    return std::ranges::binary_search(sorted_, tensor.get());
  }

  amp::StepReport update(amp::StepReport report) {
    if (report.loss_.defined()) OptimizerAccess::step_if(optimizers_, report.applied_);
    return report;
  }

  /// The optimizer asks for evaluations, and never learns of the scale. The report is that of the first, or of the one
  /// that spoiled the step.
  amp::StepReport run_many_evaluations(optim::ClosureOptimizer& optimizer, const Closure& closure) {
    constexpr int most_retries = 24;
    const Array random_state = save_generator();
    std::optional<amp::StepReport> first;
    PendingStatistics first_statistics;
    amp::StepReport report;  // of the latest evaluation
    const bool applied = OptimizerAccess::step_with(optimizer, [&] {
      const Tensor scale_before = scale_ ? clone(scale_->value()) : Tensor();
      for (int retry = 0;; ++retry) {
        restore_generator(random_state);
        if (precision_.fp8) precision_.fp8->repeat_scales();
        report = evaluate(closure);
        if (report.skip_reason() != amp::SkipReason::overflow || !scale_) break;
        if (retry < most_retries && scale_->back_off()) continue;
        scale_->value().copy_(scale_before);  // no scale helped, so this says nothing about the one that the run needs
        break;
      }
      if (!first) {
        first = report;
        first_statistics = statistics_;
      }
      if (!report.loss_.defined()) return Evaluation{};
      const DType narrowest = precision_.fp8                            ? DType::f8e4m3
                              : precision_.mode->needs == Feature::tf32 ? DType::f16
                                                                        : precision_.mode->activations;
      return Evaluation{report.loss(), report.applied(), finfo(loss_dtype_).eps, finfo(narrowest).eps,
                        report.saturated() > 0};
    });

    statistics_ = first_statistics;
    if (applied) return first.value_or(report);
    if (report.loss_.defined()) report.applied_ = zeros_like(report.applied_);
    return report;
  }

  amp::StepReport start_report() const {
    amp::StepReport report;
    if (scale_) report.scale_ = clone(scale_->value());
    return report;
  }

  /// Leaves unscaled and clipped gradients, and reports whether they may be applied.
  amp::StepReport evaluate(const Closure& closure) {
    amp::StepReport report = start_report();
    for (const Tensor& parameter : parameters_) parameter.zero_grad();
    statistics_ = {};
    const std::vector<double>& weights = options_.micro_batches;
    const double total = weights.empty() ? 1 : std::accumulate(weights.begin(), weights.end(), 0.0);
    double used = 0;
    for (std::size_t i = 0; i < std::max<std::size_t>(weights.size(), 1); ++i) {
      const double weight = weights.empty() ? 1 : weights[i];
      const Scoped recording(thread_state().grad_enabled, true);
      Tensor loss = weight > 0 ? forward(closure, static_cast<std::int64_t>(i), report) : Tensor();
      if (!loss.defined()) continue;
      used += weight;
      if (weight != total) loss = loss.to(compute_type(loss.dtype())) * (weight / total);
      report.loss_ = report.loss_.defined() ? report.loss_ + loss.detach() : kept(loss);
      // The optimizers' gradients wait for one fused pass that unscales and checks them.
      scaled_backward(precision_, loss, {}, [&](const auto& keeper) { return is_ours(keeper); });
    }
    if (!report.loss_.defined()) return report;

    Tensor norm = scale_ ? scale_->unscale(parameters_) : rescale_gradients(op, parameters_);
    if (used != total) {  // some micro-batches had no loss, so the others weigh more
      report.loss_ = report.loss_ * (total / used);
      norm = rescale_gradients(op, parameters_, full({}, total / used, DType::f64, report.loss_.device()));
    }
    check_and_clip(report, norm);
    return report;
  }

  /// Runs the closure in the mode's context, and returns its loss, if it has one.
  Tensor forward(const Closure& closure, std::int64_t index, amp::StepReport& report) {
    const std::vector<Tensor> results = [&] {
      const amp::Autocast context(precision_.context);
      const Scoped pending(thread_state().statistics, &statistics_);
      return closure(index);
    }();
    for (std::size_t i = 1; i < results.size(); ++i)
      report.outputs_.push_back(results[i].defined() ? kept(results[i]) : Tensor());
    if (results.empty() || !results[0].defined()) return {};

    const Tensor& loss = results[0];
    if (loss.numel() != 1)
      fail(op, "the loss must be one value, but is ", array_of(loss), ": reduce it with mean or sum");
    if (!loss.requires_grad())
      fail(op, "the loss has no history: it depends on no parameter, or was computed under NoGrad");
    if (!report.loss_.defined() &&
        std::ranges::any_of(parameters_, [](const Tensor& p) { return p.grad().defined(); })) {
      fail(op, "the closure has called backward itself: it should only return the loss, which step has to scale first");
    }
    loss_dtype_ = loss.dtype();
    return loss.dim() > 0 ? reshape(loss, {}) : loss;
  }

  /// Decides, on the device, whether the step applies. `norm` is that of the unscaled gradients.
  void check_and_clip(amp::StepReport& report, Tensor norm) const {
    if (!norm.defined()) fail(op, "the loss depends on none of the optimizer's parameters");
    report.loss_finite_ = both(isfinite(report.loss_).to(norm.device()), device_is_healthy(norm.device()));
    if (options_.on_gradients) {
      options_.on_gradients();
      norm = optim::clip_grad_norm(parameters_, 0).to(norm.device());
    }
    report.applied_ = report.loss_finite_ && isfinite(norm);
    if (precision_.fp8) report.saturated_ = precision_.fp8->take_saturated();

    report.grad_norm_ = norm;
    if (options_.clip_value > 0) {
      optim::clip_grad_value(parameters_, options_.clip_value);
      if (options_.clip_norm > 0) norm = rescale_gradients(op, parameters_);
    }
    clip_to_norm(parameters_, norm, options_.clip_norm);
  }

  /// What follows the update: running statistics, the FP8 scales, the loss scale, and the count of skips.
  amp::StepReport finish(amp::StepReport report) {
    if (!report.loss_.defined()) return report;
    statistics_.commit(report.applied_);
    if (precision_.fp8) {
      // The second half of a step by hand may follow another optimizer's, which has taken the products.
      const bool is_unused = !precision_.fp8->was_used() && !precision_.deferred.apply.defined();
      precision_.fp8->commit(report.applied_);
      if (is_unused && !std::exchange(precision_.warned_of_no_fp8, true)) {
        warn(text(op, ": no FP8 product ran, so this is bf16 training. FP8 covers `linear`, and not `matmul`"));
      }
    }
    const Verdict verdict{both(precision_.deferred.loss_finite, report.loss_finite_),
                          both(precision_.deferred.apply, report.applied_)};
    precision_.deferred = options_.adjust_scale ? Verdict{} : verdict;
    if (!options_.adjust_scale) return report;
    if (scale_) scale_->adjust(verdict);
    precision_.streak.count(op, verdict);
    return report;
  }

  void check_arguments() {
    if (optimizers_.empty() || std::ranges::count(optimizers_, nullptr) > 0) fail(op, "got no optimizer");
    for (optim::Optimizer* optimizer : optimizers_) {
      if (optimizers_.size() > 1 && dynamic_cast<optim::ClosureOptimizer*>(optimizer)) {
        fail(op, OptimizerAccess::name(*optimizer), " evaluates the loss itself, so it cannot share a step");
      }
      parameters_.insert(parameters_.end(), optimizer->parameters().begin(), optimizer->parameters().end());
    }
    const Device device = parameters_.front().device();
    backend(device).poll();
    precision_.fit(op, device);
    sorted_.reserve(parameters_.size());
    for (const Tensor& parameter : parameters_) {
      if (!precision_.fits(parameter)) {
        fail(op, "parameter ", sorted_.size(), " is ", array_of(parameter), ", but ", precision_.mode->name,
             " keeps its weights in ", precision_.mode->weights, ": call setup(model) first");
      }
      if (precision_.fp8) precision_.fp8->bind(std::to_string(sorted_.size()), parameter);  // if setup never saw it
      sorted_.push_back(&state_of(parameter));
    }
    std::ranges::sort(sorted_);
    if (std::ranges::adjacent_find(sorted_) != sorted_.end()) fail(op, "a parameter is in two of the optimizers");

    if (std::isnan(options_.clip_norm) || std::isnan(options_.clip_value)) fail(op, "a clipping limit is NaN");
    for (const double weight : options_.micro_batches) {
      if (!(weight >= 0) || std::isinf(weight))
        fail(op, "a micro-batch's weight must be finite and not negative, but is ", weight);
    }
  }

  Scoped<ThreadState> modes_{thread_state(), {.grad_enabled = false}};  // only the closure is recorded and autocast
  PrecisionState& precision_;
  const std::vector<optim::Optimizer*>& optimizers_;
  const amp::StepOptions& options_;
  LossScale* scale_ = nullptr;
  std::vector<Tensor> parameters_;
  std::vector<const TensorState*> sorted_;  // the same, by address
  DType loss_dtype_ = DType::f32;
  PendingStatistics statistics_;  // of the latest evaluation
};

}  // namespace detail

namespace amp {

using namespace detail;

StepReport Precision::run(const Optimizers& optimizers, const Closure& closure, const StepOptions& options) {
  return Step(*state_, optimizers, options).run(closure);
}

StepReport Precision::step(const Optimizers& optimizers, const StepOptions& options) {
  return Step(*state_, optimizers, options).run_by_hand();
}

void Precision::backward(const Tensor& loss, const GradOptions& options) {
  const Scoped modes(thread_state(), {.grad_enabled = true});
  array_of(loss, "Precision::backward");
  prune(state_->pending);
  if (state_->fp8 && state_->pending.empty()) state_->fp8->forget_pending();
  PrecisionState::Pending pending{sum(loss.detach().to(compute_type(loss.dtype())))};
  scaled_backward(*state_, loss, options, [&](const std::shared_ptr<TensorState>& keeper) {
    pending.tensors.emplace_back(keeper, keeper->clears);
    return false;
  });
  state_->pending.push_back(std::move(pending));
}

double StepReport::loss() const { return loss_.defined() ? loss_.item() : NAN; }
double StepReport::scale() const { return scale_.defined() ? scale_.item() : 1; }
double StepReport::grad_norm() const { return grad_norm_.defined() ? grad_norm_.item() : 0; }
std::int64_t StepReport::saturated() const {
  return saturated_.defined() ? static_cast<std::int64_t>(saturated_.item()) : 0;
}

SkipReason StepReport::skip_reason() const {
  if (!loss_.defined()) return SkipReason::no_loss;
  if (applied_.item() != 0) return SkipReason::none;
  return loss_finite_.item() != 0 ? SkipReason::overflow : SkipReason::non_finite_loss;
}

std::string to_string(SkipReason reason) {
  switch (reason) {
    case SkipReason::overflow: return "overflow";
    case SkipReason::non_finite_loss: return "non-finite loss";
    case SkipReason::no_loss: return "no loss";
    default: return "none";
  }
}

std::ostream& operator<<(std::ostream& out, SkipReason reason) { return out << to_string(reason); }

}  // namespace amp
}  // namespace mantissa
