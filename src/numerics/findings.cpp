// What counts as trouble, and how it is said.
#include <algorithm>

#include "report/wording.h"
#include "tally.h"
#include "tracer.h"

namespace mantissa::amp {

using namespace detail;

namespace {

/// By the name that `to_string` gives a format.
bool has_blocks(const std::string& format) {
  return format.starts_with("mx-") || format.find(" by ") != std::string::npos;
}

using enum Finding::Kind;

constexpr double most_saturated = 0.05;
constexpr double most_merged = 0.01;
constexpr double most_lost_update = 0.1;
constexpr double least_notable_error = 0.01;
constexpr double most_gradient_error = 0.5;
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
  const bool has_cause = !found.empty();  // of gradients that are all zeros
  double largest = 0;
  for (const ParameterSummary& p : report.parameters) largest = std::max(largest, p.gradient_size);
  for (const ParameterSummary& p : report.parameters) {
    if (p.is_frozen) continue;
    auto add = [&](Finding::Kind kind, const std::string& what, const char* remedy) {
      found.push_back({kind, p.name, text("The parameter ", p.name, " ", what), remedy});
    };
    if (!p.got_gradient || report.steps - p.last_gradient_step > 10 + report.steps / 4) {
      add(no_gradient,
          text(p.got_gradient ? text("has got no gradient since step ", p.last_gradient_step) : "never got a gradient",
               ": the graph is cut between it and the loss."),
          "Look for a detach(), a NoGrad scope, an item() or a cast to integers after it, for a layer that is never "
          "called, or for a grad() without {.create_graph = true}.");
    } else if (p.gradient_is_zero && !has_cause) {
      add(no_gradient, "only got gradients that are all zeros.",
          "Look for a round(), a sign(), a factor of 0 or a dead activation after it.");
    } else if (!p.was_written && report.steps > report.skipped_steps) {
      add(lost_updates, "got a gradient, but was never updated.",
          "Give it to the optimizer, or freeze it with requires_grad_(false).");
    }
    // A gradient far below the others is rounding noise, as that of a bias before a batch norm is.
    if (p.update_lost > most_lost_update && p.gradient_size >= 1e-5 * largest) {
      add(lost_updates,
          text("loses ", percent(*p.update_lost), " of its updates to rounding in ", p.dtype,
               ": they are too small beside its values."),
          size_of(p.dtype) < 4
              ? "Update it with an optimizer, which keeps an f32 master copy by default, or round stochastically."
              : "Raise the learning rate, train an offset from the large value, or use fp64.");
    }
  }
}

void add_tensors(const NumericsReport& report, std::vector<Finding>& found) {
  for (const TensorSummary& t : report.tensors) {  // in the order in which they were made, so causes come first
    if (has_blocks(t.format)) continue;            // within a block, values are meant to vanish and to saturate
    const bool is_gradient = t.role == "gradient";
    const bool is_scaled = t.exponents != t.unscaled_exponents;
    const std::string subject = text("the ", t.role, " of ", t.name);
    if (t.lost > most_lost_mass) {
      found.push_back(
          {underflow, t.name,
           text("In ", t.format, ", ", percent(t.underflow), " of the values of ", subject,
                " round to zero, and with them ", percent(t.lost), " of its magnitude.",
                t.first_lossy_step > 1 ? text(" It was first seen in step ", t.first_lossy_step, ".") : ""),
           !is_gradient ? "Scale these values up, keep the op in f32 with keep_f32, or use a format with more range."
           : is_scaled
               ? "Raise the loss scale, keep the op in f32 with keep_f32, or use a format with more range, such as "
                 "bf16."
               : "Use a loss scaler, as fp16-mixed does by default, or a format with more range, such as bf16."});
    }
    if (t.merged > most_merged) {
      found.push_back({merged_integers, t.name,
                       text("In ", t.format, ", ", percent(t.merged), " of the distinct whole numbers in ", subject,
                            " round to the same value as another: the format has them all only up to ",
                            printed("%.0f", 2 / t.limits.eps), "."),
                       "Keep positions, indices and counts in a wider dtype until they have been encoded, or keep the "
                       "op in f32 with keep_f32."});
    }
    const bool is_routine = (is_gradient && is_scaled) || op_of(t.name) == "where";  // the scaler's search, or a mask
    if (t.most_saturated > most_saturated && !is_routine && !(report.fault && report.fault->site == t.name)) {
      found.push_back({saturation, t.name,
                       text("Up to ", percent(t.most_saturated), " of the values of ", subject,
                            " in one step were beyond the range of ", t.format, "."),
                       t.format.starts_with("f8")
                           ? "Give FP8 a margin or current scaling, or keep the op in f32 with keep_f32."
                           : "Scale them down, or keep the op in f32 with keep_f32."});
    }
  }
}

void add_errors(const Comparison& comparison, std::vector<Finding>& found) {
  const std::size_t others = found.size();
  const char* remedy = "Keep the ops that make its inputs in f32. amp::advise finds which.";
  for (const OpError& op : comparison.ops) {
    if (!op.amplifies || op.added < least_notable_error) continue;
    found.push_back(
        {amplified_error, op.site,
         op.in_backward
             ? text("In ", comparison.mode, ", the backward of ", op.site, " adds an error of ", percent(op.added),
                    " to a gradient. Most likely its terms cancel or underflow.")
             : text("In ", comparison.mode, ", ", op.site, " turns an error of ", percent(op.input_error),
                    " in its inputs into ", percent(op.error),
                    " in its result. Most likely large values cancel there, and leave what their rounding has spoilt."),
         remedy});
  }
  if (found.size() > others || comparison.parameters.empty() || comparison.parameters[0].error <= most_gradient_error)
    return;
  const GradientError& worst = comparison.parameters[0];
  found.push_back(
      {amplified_error, worst.parameter,
       text("In ", comparison.mode, ", the gradient of ", worst.parameter, " is ", percent(worst.error), " off."),
       "amp::advise finds what to keep in f32."});
}

}  // namespace

std::vector<Finding> NumericsReport::findings() const {
  std::vector<Finding> all;
  if (fault) add_fault(*fault, all);
  add_tensors(*this, all);
  add_parameters(*this, all);
  if (comparison) add_errors(*comparison, all);
  if (!fault && non_finite_losses > 0) {
    all.push_back(
        {non_finite, "",
         text("The loss was not finite in ", non_finite_losses, " of ", steps, " steps, but in none that was watched."),
         "Watch every step to catch the op."});
  } else if (!fault && skipped_steps > 20 + steps / 20) {
    all.push_back({skips, "", text(skipped_steps, " of ", steps, " steps were skipped."),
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
