#include "trial.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "../amp/policies.h"
#include "../autograd/ops/creation.h"
#include "../autograd/ops/ops.h"
#include "../autograd/ops/round_to_format.h"
#include "../autograd/ops/statistics.h"
#include "../optim/narrow_weights.h"
#include "../tensor/generator.h"
#include "../tensor/kernels.h"
#include "../tensor/program/recorder.h"
#include "tally.h"

namespace mantissa::detail {

Trials::Trials(const char* op, const amp::Precision& precision, const StateDict& parameters,
               const std::function<Tensor()>& loss)
    : op_(op), precision_(*PrecisionAccess::state(precision)), loss_(loss) {
  refuse_in_recording(op, "a comparison of precisions", "call it between steps");
  if (!loss) fail(op, "got an empty function");
  for (const auto& [name, tensor] : parameters) {
    if (!tensor.requires_grad()) continue;
    if (!state_of(tensor).entry->is_leaf())
      fail(op, name, " is the result of ", state_of(tensor).entry->name, ", not a parameter");
    precision_.fit(op, tensor.device());
    if (!precision_.fits(tensor)) {
      fail(op, "parameter ", name, " is ", array_of(tensor), ", but ", precision_.name, " keeps its weights in ",
           precision_.mode->weights, ": call setup(model) first");
    }
    names_.push_back(name);
    parameters_.push_back(tensor);
  }
  if (parameters_.empty()) fail(op, "got no parameter that wants a gradient");
}

Outcome Trials::run(const amp::AutocastState& context, double scale, TrialTracer* tracer) const {
  struct SameRandomNumbers {
    Array state = save_generator();
    ~SameRandomNumbers() { restore_generator(state); }
  } const random;
  const Scoped same_dropout(rounding_spares_generator(), true);
  Fp8State::Seen unused;
  const Scoped fp8(precision_.fp8 ? precision_.fp8->seen : unused, {});
  PendingStatistics never_applied;
  Place root;
  const Scoped modes(thread_state(), {.statistics = &never_applied, .place = &root, .observer = tracer});
  if (tracer) tracer->restart(scale);

  const Tensor loss = [&] {
    const amp::Autocast scope(context);
    return loss_();
  }();
  if (array_of(loss, op_).numel() != 1) fail(op_, "the loss must be one value, but is ", array_of(loss));
  if (!loss.requires_grad())
    fail(op_,
         "the loss has no history: it depends on no parameter, was computed under NoGrad, or comes from a gradient "
         "that was taken without {.create_graph = true}");
  const Tensor scaled = [&] {
    const ObservedBy nobody(nullptr);
    return loss.to(compute_type(loss.dtype())) * scale;
  }();
  const LossBackward loss_backward(precision_.fp8.get());
  const std::vector<Tensor> gradients = grad(scaled, parameters_, {.allow_unused = true});

  thread_state().observer = nullptr;
  Outcome outcome{loss.item(), {}};
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    const Tensor unscaled = gradients[i].defined() ? gradients[i].to(DType::f64) / scale : zeros_like(parameters_[i]);
    outcome.gradients.push_back(doubles_on_host(array_of(unscaled)));
  }
  return outcome;
}

Outcome Trials::exact(TrialTracer* tracer) const {
  std::deque<Scoped<Array>> values;
  std::deque<Scoped<std::shared_ptr<Entry>>> leaves;
  const Bookkeeping bookkeeping;
  for (const Tensor& parameter : parameters_) {
    TensorState& state = state_of(parameter);
    values.emplace_back(state.array, convert(array_of(precise_value(parameter)), DType::f64));
    leaves.emplace_back(state.entry, std::make_shared<Entry>("leaf", state.array));
  }
  return run(AutocastAccess::fp64(), 1, tracer);
}

Outcome Trials::in_mode(const std::vector<std::string>& keep_f32, TrialTracer* tracer) const {
  const LossScale* scaler = precision_.loss_scale();
  const amp::AutocastState context = precision_.context_keeping(keep_f32);
  for (double scale = scaler ? scaler->value().item() : 1;; scale /= 2) {  // as the scaler would, over some steps
    Outcome outcome = run(context, scale, tracer);
    const bool overflowed =
        std::isfinite(outcome.loss) &&
        std::ranges::any_of(outcome.gradients, [](const Array& gradient) { return !Extremes(gradient).is_finite(); });
    if (!overflowed || !scaler || !scaler->options().dynamic || scale / 2 < scaler->options().min_scale) return outcome;
  }
}

std::vector<amp::GradientError> Trials::errors(const Outcome& got, const Outcome& exact) const {
  std::vector<Agreement> agreements;
  double total = 0;
  for (std::size_t i = 0; i < names_.size(); ++i)
    total += agreements.emplace_back(got.gradients[i], exact.gradients[i]).exact_squared;
  std::vector<amp::GradientError> errors;
  for (Agreement& each : agreements) {
    // Some gradients are zero but for fp64's own rounding, such as that of a bias before a batch norm.
    const bool is_zero = each.exact_squared <= 1e-24 * total;
    const double cosine = is_zero ? 1 : each.product / std::sqrt(each.exact_squared) / std::sqrt(each.got_squared);
    if (is_zero) each.exact_squared = total;
    errors.push_back({names_[errors.size()], each.relative_error(), std::isfinite(cosine) ? std::min(cosine, 1.0) : 0});
  }
  std::ranges::stable_sort(errors, std::greater(), &amp::GradientError::error);
  return errors;
}

Agreement::Agreement(const Array& got, const Array& exact, double scale) {
  const Array first = doubles_on_host(got);
  const Array second = doubles_on_host(exact);
  for (std::int64_t i = 0; i < first.numel(); ++i) {
    const double a = first.data<double>()[i] / scale;
    const double b = second.data<double>()[i];
    const bool is_mask = b <= -1e8 || (b <= -1e4 && a == -INFINITY);
    if (is_mask && a < 0) continue;
    if (!std::isfinite(b) && (a == b || (std::isnan(a) && std::isnan(b)))) continue;
    difference += (a - b) * (a - b);
    got_squared += a * a;
    exact_squared += b * b;
    product += a * b;
  }
}

double Agreement::relative_error() const {
  if (!std::isfinite(difference)) return INFINITY;
  return difference == 0 ? 0 : exact_squared == 0 ? 1 : std::sqrt(difference / exact_squared);
}

}  // namespace mantissa::detail
