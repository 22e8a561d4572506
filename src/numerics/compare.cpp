// Two runs of one batch, op by op. An op adds the error of its own roundings, or if that is more, the amount by which
// its result's error exceeds its inputs'. So an op that only passes error on scores nothing, and a cancellation, which
// rounds nothing itself, scores what it exposes. Its backward is scored in the same way.
#include <algorithm>
#include <cmath>

#include "../autograd/ops/round_to_format.h"
#include "../tensor/kernels.h"
#include "shadow.h"
#include "trial.h"

namespace mantissa {

using namespace detail;

namespace {

/// Keeps every op of a run, under its site and which call of that site it was.
class Transcript final : public TrialTracer {
 public:
  struct Op : TracedOp {
    double rounding = 0;
    Array gradient = {};
    std::map<std::string, Array> given = {};  // by its backward, under where they go
  };
  std::map<std::string, std::vector<std::shared_ptr<Op>>> ops;
  double loss_scale = 1;

  void restart(double scale) override {
    ops.clear();
    by_site_.clear();
    loss_scale = scale;
  }
  void walks(const Tensor& /*output*/, bool /*is_loss*/) override {  // only the last, from the loss, counts
    for (const auto& [site, op] : by_site_) {
      op->gradient = {};
      op->given.clear();
    }
  }
  void gives(const Entry& to, const Tensor& gradient) override {
    const auto found = by_site_.find(running.get());
    if (found == by_site_.end() || to.site == running) return;
    found->second->given.emplace(text(to.site ? to.site->id : "", gradient.shape()),
                                 clone(convert(array_of(gradient), to.grad_dtype)));
    shadow_.forget();
  }
  void reaches(const Entry& entry, const Tensor& gradient) override {
    Tracer::reaches(entry, gradient);
    const auto found = by_site_.find(entry.site.get());
    if (found != by_site_.end() && entry.site->result_entry == entry.number)
      found->second->gradient = array_of(gradient);
  }
  void quantizes(Role role, const Array& scaled, const std::string& format, const FloatInfo& limits) override {
    Tracer::quantizes(role, scaled, format, limits);
    if (!open) return;
    const Bookkeeping bookkeeping;
    const Format elements{limits.exponent_bits, limits.mantissa_bits,
                          limits.has_inf ? Specials::inf_and_nan : Specials::none, true};
    has_cast(scaled, round_to_format(scaled, -1, {elements, Rounding::nearest, compute_type(scaled.dtype())}).codes);
  }

 private:
  void has_cast(const Array& from, const Array& to) override {
    if (!from.is_same_view(to)) rounding_ = std::hypot(rounding_, Agreement(to, from).relative_error());
  }

  void ran(const TracedOp& op) override {
    has_cast(shadow_.unrounded(op.result), op.result);
    shadow_.forget();
    const double rounding = std::exchange(rounding_, 0);
    // An explicit cast rounds alike in both runs, and in one of them it may be none.
    if (op_of(op.site->id) != "cast")
      by_site_[op.site.get()] = ops[op.site->id].emplace_back(std::make_shared<Op>(Op{op, rounding}));
  }

  std::map<const Site*, std::shared_ptr<Op>> by_site_;
  StateDict no_parameters_;
  Shadow shadow_{no_parameters_};
  double rounding_ = 0;
};

amp::OpError measured(const Transcript::Op& got, const Transcript::Op& exact, double scale) {
  auto error = [](const Array& a, const Array& b, double factor = 1) {
    return a.defined() && b.defined() && a.shape() == b.shape() ? Agreement(a, b, factor).relative_error() : 0;
  };
  amp::OpError op{got.site->id, got.format};
  for (std::size_t i = 0; i < std::min(got.inputs.size(), exact.inputs.size()); ++i) {
    if (is_floating(got.inputs[i].dtype()))
      op.input_error = std::max(op.input_error, error(got.inputs[i], exact.inputs[i]));
  }
  op.error = error(got.result, exact.result);
  op.gradient_error = error(got.gradient, exact.gradient, scale);
  op.added = std::max(op.error > op.input_error ? op.error - op.input_error : 0, std::min(got.rounding, op.error));
  op.amplifies = op.error > 8 * std::max(op.input_error, got.epsilon / 2);

  const double inherited = std::max({op.gradient_error, op.input_error, op.error});
  for (const auto& [to, gradient] : got.given) {
    const auto other = exact.given.find(to);
    const double made = other == exact.given.end() ? 0 : error(gradient, other->second, scale);
    if (!(made - inherited > op.added)) continue;
    op.added = made - inherited;
    op.in_backward = true;
    op.amplifies =
        made > std::max(8 * std::max(inherited, got.epsilon / 2), 0.25);  // rectifiers flip a few in a hundred
  }
  return op;
}

}  // namespace

amp::Comparison amp::compare(const Precision& precision, const NamedParameters& parameters,
                             const std::function<Tensor()>& loss) {
  const Trials trials("compare", precision, parameters, loss);
  Transcript exact_ops;
  const Outcome exact = trials.exact(&exact_ops);
  Transcript ops;
  const Outcome got = trials.in_mode(trials.precision().options.keep_f32, &ops);

  Comparison comparison{precision.name(), got.loss, exact.loss, {}, trials.errors(got, exact)};
  for (const auto& [site, calls] : ops.ops) {
    const auto& others = exact_ops.ops[site];
    const bool is_unused = std::ranges::all_of(
        calls, [](const auto& call) { return call->site->result_entry != UINT64_MAX && !call->gradient.defined(); });
    if (is_unused) continue;                                                   // as a sum that only seeds `grad` is
    for (std::size_t i = 0; i < std::min(calls.size(), others.size()); ++i) {  // a site's worst call stands for it
      const OpError op = measured(*calls[i], *others[i], ops.loss_scale);
      if (i == 0) comparison.ops.push_back(op);
      if (op.added > comparison.ops.back().added) comparison.ops.back() = op;
    }
  }
  std::ranges::stable_sort(comparison.ops, std::greater(), &OpError::added);
  return comparison;
}

}  // namespace mantissa
