// What counts as trouble, and how it is said.
#include <algorithm>

#include "wording.h"

namespace mantissa::amp {

using namespace detail;

namespace {

using enum Finding::Kind;

// Healthy runs underflow many values that are too small to matter, so underflow is judged by its share of the sum.
constexpr double most_lost_mass = 0.01;
constexpr double most_saturated = 0.05;  // the floor rule of MX formats saturates a few in a hundred by design
constexpr double most_lost_update = 0.1;
constexpr double least_notable_error = 0.01;
constexpr std::size_t most_of_a_kind = 3;

void add_fault(const Fault& fault, std::vector<Finding>& found) {
  std::string inputs;
  for (const std::string& input : fault.inputs) inputs += (inputs.empty() ? " It read " : "; ") + input;
  found.push_back({non_finite, fault.site,
                   text("In step ", fault.step, ", ", fault.in_backward ? "the backward of " : "", fault.site, " (op ",
                        fault.position, " on the tape) made the first ", fault.made, ". ", fault.cause, inputs,
                        inputs.empty() ? "" : "."),
                   fault.remedy});
}

void add_parameters(const NumericsReport& report, std::vector<Finding>& found) {
  for (const ParameterSummary& p : report.parameters) {
    if (!p.got_gradient && !p.is_frozen) {
      found.push_back(
          {no_gradient, p.name,
           text("The parameter ", p.name, " never got a gradient: the graph is cut between it and the loss."),
           "Look for a detach(), a NoGrad scope, an item() or a cast to integers after it, or for a layer that is "
           "never called."});
    }
    if (p.update_lost > most_lost_update) {
      found.push_back(
          {lost_updates, p.name,
           text("Rounding to ", p.dtype, " loses ", percent(*p.update_lost), " of the updates of ", p.name,
                ": they are too small beside its values."),
           size_of(p.dtype) < 4
               ? "Update it with an optimizer, which keeps an f32 master copy by default, or round stochastically."
               : "Raise the learning rate, train an offset from the large value, or use fp64."});
    }
  }
}

void add_tensors(const NumericsReport& report, std::vector<Finding>& found) {
  for (const TensorSummary& t : report.tensors) {  // in the order in which they were made, so causes come first
    const bool is_gradient = t.role == "gradient";
    const bool is_scaled = t.exponents != t.unscaled_exponents;
    const std::string subject = text("the ", t.role, " of ", t.name);
    if (t.lost > most_lost_mass && !t.format.starts_with("mx-")) {  // within a block, small values are meant to vanish
      found.push_back(
          {underflow, t.name,
           text("In ", t.format, ", ", percent(t.underflow), " of the values of ", subject,
                " round to zero, and with them ", percent(t.lost), " of its magnitude."),
           !is_gradient ? "Scale these values up, keep the op in f32 with keep_f32, or use a format with more range."
           : is_scaled
               ? "Raise the loss scale, keep the op in f32 with keep_f32, or use a format with more range, such as "
                 "bf16."
               : "Use a loss scaler, as fp16-mixed does by default, or a format with more range, such as bf16."});
    }
    const bool is_routine = is_gradient && is_scaled;
    if (t.saturated > most_saturated && !is_routine && !(report.fault && report.fault->site == t.name)) {
      found.push_back(
          {saturation, t.name,
           text(percent(t.saturated), " of the values of ", subject, " are beyond the range of ", t.format, "."),
           "Scale them down, give FP8 a margin, or keep the op in f32 with keep_f32."});
    }
  }
}

void add_errors(const Comparison& comparison, std::vector<Finding>& found) {
  for (const OpError& op : comparison.ops) {
    if (!op.amplifies || op.error < least_notable_error) continue;
    found.push_back(
        {amplified_error, op.site,
         text("In ", comparison.mode, ", ", op.site, " turns an error of ", percent(op.input_error),
              " in its inputs into ", percent(op.error),
              " in its result. Most likely large values cancel there, and leave what their rounding has spoilt."),
         "Keep the ops that make its inputs in f32. amp::advise finds which."});
  }
}

}  // namespace

std::vector<Finding> NumericsReport::findings() const {
  std::vector<Finding> all;
  if (fault) add_fault(*fault, all);
  add_parameters(*this, all);
  add_tensors(*this, all);
  if (comparison) add_errors(*comparison, all);
  const bool has_lost_losses =
      std::ranges::any_of(timeline, [](const TimelinePoint& point) { return point.loss != point.loss; });
  if (!fault && (skipped_steps > 20 + steps / 20 || has_lost_losses)) {
    all.push_back({skips, "",
                   text(skipped_steps, " of ", steps, " steps were skipped",
                        has_lost_losses ? ", and some had no finite loss." : "."),
                   "Watch every step to catch the op, and check that the loss scale does not grow too fast."});
  }
  std::ranges::stable_sort(all, {}, &Finding::kind);

  std::vector<Finding> found;
  for (auto first = all.begin(); first != all.end();) {
    const auto end = std::find_if(first, all.end(), [&](const Finding& each) { return each.kind != first->kind; });
    const auto shown = std::min<std::ptrdiff_t>(end - first, most_of_a_kind);
    found.insert(found.end(), first, first + shown);
    if (first + shown != end) found.back().text += text(" There are ", end - first - shown, " more like it.");
    first = end;
  }
  return found;
}

}  // namespace mantissa::amp
