// One training step, from the closure to the adjusted scale.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <ostream>

#include "../autograd/creation.h"
#include "../autograd/op_scope.h"
#include "../autograd/ops.h"
#include "../optim/clip.h"
#include "../optim/gradients.h"
#include "../tensor/element.h"
#include "../tensor/generator.h"
#include "precision_state.h"

namespace mantissa {
namespace detail {

class Step {
 public:
  Step(PrecisionState& precision, const amp::Optimizers& optimizers, const Closure& closure,
       const amp::StepOptions& options)
      : precision_(precision), optimizers_(optimizers.list_), closure_(closure), options_(options) {
    for (const optim::Optimizer* optimizer : optimizers_) {
      parameters_.insert(parameters_.end(), optimizer->parameters().begin(), optimizer->parameters().end());
    }
    check_arguments();
  }

  amp::StepReport run() {
    auto* evaluating = dynamic_cast<optim::ClosureOptimizer*>(optimizers_.front());
    amp::StepReport report = evaluating ? run_many_evaluations(*evaluating) : run_one_evaluation();
    if (!report.loss_.defined()) return report;
    precision_.streak.count(op, {report.loss_finite_, report.applied_}, report.scale_);
    return report;
  }

 private:
  static constexpr const char* op = "Precision::step";

  amp::StepReport run_one_evaluation() {
    amp::StepReport report = evaluate();
    if (!report.loss_.defined()) return report;
    for (optim::Optimizer* optimizer : optimizers_) OptimizerAccess::step_if(*optimizer, report.applied_);
    if (scale_) scale_->adjust({report.loss_finite_, report.applied_});
    return report;
  }

  /// The optimizer asks for evaluations, and never learns of the scale. The report is that of the first, or of
  /// the one that spoiled the step.
  amp::StepReport run_many_evaluations(optim::ClosureOptimizer& optimizer) {
    constexpr int most_retries = 24;
    const Array random_state = save_generator();
    std::optional<amp::StepReport> first;
    amp::StepReport report;  // of the latest evaluation
    const bool applied = OptimizerAccess::step_with(optimizer, [&] {
      const Tensor scale_before = scale_ ? clone(scale_->value()) : Tensor();
      for (int retry = 0;; ++retry) {
        restore_generator(random_state);
        report = evaluate();
        if (report.skip_reason() != amp::SkipReason::overflow || !scale_) break;
        if (retry < most_retries && scale_->back_off()) continue;
        // No scale helped. If this was only a wild trial, it says nothing about the scale that the run needs.
        if (first) scale_->value().copy_(scale_before);
        break;
      }
      if (!first) first = report;
      if (!report.loss_.defined()) return Evaluation{};
      return Evaluation{report.loss(), report.applied(), finfo(loss_dtype_).eps, finfo(precision_.mode.products).eps};
    });

    if (applied) {
      report = first.value_or(report);
      if (scale_) scale_->adjust({report.loss_finite_, report.applied_});
    } else if (report.loss_.defined()) {
      report.applied_ = zeros_like(report.applied_);
    }
    return report;
  }

  /// Leaves unscaled and clipped gradients, and reports whether they may be applied.
  amp::StepReport evaluate() {
    amp::StepReport report;
    for (const Tensor& parameter : parameters_) parameter.zero_grad();
    const std::vector<double>& weights = options_.micro_batches;
    const double total = weights.empty() ? 1 : std::accumulate(weights.begin(), weights.end(), 0.0);
    double used = 0;
    for (std::size_t i = 0; i < std::max<std::size_t>(weights.size(), 1); ++i) {
      const double weight = weights.empty() ? 1 : weights[i];
      if (weight > 0 && forward_and_backward(static_cast<std::int64_t>(i), weight / total, report)) used += weight;
    }
    if (!report.loss_.defined()) return report;
    if (used != total) {  // some micro-batches had no loss, so the others weigh more
      report.loss_ = report.loss_ * (total / used);
      rescale_gradients(op, parameters_, full({}, total / used, DType::f64, report.loss_.device()));
    }

    if (scale_) report.scale_ = clone(scale_->value());
    Tensor norm = scale_ ? scale_->unscale(parameters_) : rescale_gradients(op, parameters_);
    if (!norm.defined()) fail(op, "the loss depends on none of the optimizer's parameters");
    report.loss_finite_ = isfinite(report.loss_);
    report.applied_ = report.loss_finite_ && isfinite(norm);
    if (options_.on_gradients) {
      options_.on_gradients();
      norm = optim::clip_grad_norm(parameters_, 0).to(norm.device());
      report.applied_ = report.applied_ && isfinite(norm);
    }

    report.grad_norm_ = norm;
    if (options_.clip_value > 0) {
      optim::clip_grad_value(parameters_, options_.clip_value);
      if (options_.clip_norm > 0) norm = rescale_gradients(op, parameters_);
    }
    clip_to_norm(parameters_, norm, options_.clip_norm);
    return report;
  }

  /// Adds one micro-batch to the gradients and to the report. Returns false if it had no loss.
  bool forward_and_backward(std::int64_t index, double share, amp::StepReport& report) {
    const Scoped recording(thread_state().grad_enabled, true);
    const std::vector<Tensor> results = [&] {
      const amp::Autocast context(precision_.context);
      return closure_(index);
    }();
    for (std::size_t i = 1; i < results.size(); ++i) {
      report.outputs_.push_back(results[i].defined() ? kept(results[i]) : Tensor());
    }
    if (results.empty() || !results[0].defined()) return false;

    Tensor loss = results[0];
    if (loss.numel() != 1)
      fail(op, "the loss must be one value, but is ", array_of(loss), ": reduce it with mean or sum");
    if (!loss.requires_grad())
      fail(op, "the loss has no history: it depends on no parameter, or was computed under NoGrad");
    if (std::ranges::any_of(parameters_, [](const Tensor& p) { return p.grad().defined(); }) &&
        !report.loss_.defined()) {
      fail(op, "the closure has called backward itself: it should only return the loss");
    }
    loss_dtype_ = loss.dtype();
    if (loss.dim() > 0) loss = reshape(loss, {});
    if (share != 1) loss = loss.to(compute_type(loss.dtype())) * share;
    report.loss_ = report.loss_.defined() ? report.loss_ + loss.detach() : kept(loss);
    (scale_ ? scale_->scaled(loss) : loss).backward();
    return true;
  }

  /// A result without its history, and copied if it is a view of a weight, which the update is about to change.
  static Tensor kept(const Tensor& result) {
    return array_of(result).storage()->is_weight ? clone(result.detach()) : result.detach();
  }

  void check_arguments() const {
    if (optimizers_.empty()) fail(op, "got no optimizer");
    for (optim::Optimizer* optimizer : optimizers_) {
      if (std::ranges::count(optimizers_, optimizer) > 1)
        fail(op, "got the same ", OptimizerAccess::name(*optimizer), " twice");
      if (optimizers_.size() > 1 && dynamic_cast<optim::ClosureOptimizer*>(optimizer)) {
        fail(op, OptimizerAccess::name(*optimizer), " evaluates the loss itself, so it cannot share a step");
      }
    }
    const Mode& mode = precision_.mode;
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      if (parameters_[i].dtype() == mode.weights) continue;
      fail(op, "parameter ", i, " is ", array_of(parameters_[i]), ", but ", mode.name, " keeps its weights in ",
           mode.weights, ": call setup(model) first");
    }
    if (std::isnan(options_.clip_norm) || std::isnan(options_.clip_value)) fail(op, "a clipping limit is NaN");
    for (const double weight : options_.micro_batches) {
      if (!(weight >= 0) || std::isinf(weight))
        fail(op, "a micro-batch's weight must be finite and not negative, but is ", weight);
    }
  }

  PrecisionState& precision_;
  const std::vector<optim::Optimizer*>& optimizers_;
  const Closure& closure_;
  const amp::StepOptions& options_;
  LossScale* scale_ = precision_.loss_scale();
  std::vector<Tensor> parameters_;
  DType loss_dtype_ = DType::f32;
  Scoped<ThreadState> modes_{thread_state(), {.grad_enabled = false}};  // only the closure is recorded and autocast
};

}  // namespace detail

namespace amp {

StepReport Precision::run(const Optimizers& optimizers, const detail::Closure& closure, const StepOptions& options) {
  return detail::Step(*state_, optimizers, closure, options).run();
}

double StepReport::loss() const { return loss_.defined() ? loss_.item() : NAN; }
double StepReport::scale() const { return scale_.defined() ? scale_.item() : 1; }
double StepReport::grad_norm() const { return grad_norm_.defined() ? grad_norm_.item() : 0; }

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
