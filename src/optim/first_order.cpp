// SGD, Adam and AdamW. Their arithmetic is in tensor/update.h.
#include "first_order.h"

#include <algorithm>

#include "../autograd/ops.h"
#include "../tensor/call.h"
#include "checks.h"
#include "masters.h"

namespace mantissa::optim {

using namespace detail;

void FusedOptimizer::update_if(const Tensor& apply) {
  // Gather every group's operands first. That can fail, for want of memory; the updates then cannot.
  struct Update {
    Rule rule;
    Tensor rate;
    std::vector<const Array*> out = {};
    std::vector<const Array*> in = {};
  };
  std::vector<Update> updates;
  const Tensor factor = schedule_factor();
  for (const Group& group : groups_) {
    Update& update =
        updates.emplace_back(Update{rule(group.options), factor.defined() ? group.rate * factor : group.rate});
    update.out.reserve((group.last - group.first) * update_outputs);
    update.in.reserve(group.last - group.first + 2);
    update.in = {&array_of(update.rate), apply.defined() ? &array_of(apply) : nullptr};
    for (std::size_t p = group.first; p < group.last; ++p) {
      const TensorState& parameter = state_of(parameters_[p]);
      if (!parameter.grad.defined()) continue;
      update.in.push_back(&array_of(parameter.grad));
      update.out.push_back(&parameter.array);
      update.out.push_back(needs_master(parameters_[p]) ? &array_of(master_of(parameters_[p])) : nullptr);
      for (std::size_t s = 0; s < update.rule.state.size(); ++s) {
        const char* name = update.rule.state[s];
        update.out.push_back(name ? &array_of(slot(p, name, s == 2)) : nullptr);
      }
    }
  }
  for (const Update& update : updates) {
    if (update.out.empty()) continue;
    launch({.name = name_.c_str(),
            .kind = Kind::update,
            .op = update.rule.op,
            .out = update.out,
            .in = update.in,
            .scalars = update.rule.scalars});
  }
}

void FusedOptimizer::check_state(std::size_t parameter, const State& state) const {
  if (state.empty()) return;  // it has had no gradient yet
  StateDict wanted;
  StateDict given;
  const auto names = rule(group_options(group_of(parameters_[parameter]))).state;
  for (std::size_t s = 0; s < names.size(); ++s) {
    if (names[s]) wanted.set(text("state.", parameter, ".", names[s]), s == 2 ? steps_ : parameters_[parameter]);
  }
  for (const auto& [name, tensor] : state) given.set(text("state.", parameter, ".", name), tensor);
  require_same_keys("load_state_dict", wanted, given);
}

SGD::SGD(const std::vector<Tensor>& parameters, const SGDOptions& options)
    : FusedOptimizer(parameters, options.lr, "SGD"), options_(options) {
  rule({});
}

FusedOptimizer::Rule SGD::rule(const GroupOptions& group) const {
  const double momentum = group.momentum.value_or(options_.momentum);
  const double decay = group.weight_decay.value_or(options_.weight_decay);
  if (group.beta1 || group.beta2 || group.eps) fail("SGD", "has no beta1, beta2 or eps");
  require_at_least("SGD", "momentum", momentum, 0);
  require_at_least("SGD", "weight_decay", decay, 0);
  if (options_.nesterov && momentum == 0) fail("SGD", "nesterov needs a momentum above 0");
  return {static_cast<int>(UpdateOp::sgd),
          {momentum, decay, options_.nesterov ? 1.0 : 0.0},
          {momentum != 0 ? "momentum_buffer" : nullptr}};
}

Adam::Adam(const std::vector<Tensor>& parameters, const AdamOptions& options, bool decoupled)
    : FusedOptimizer(parameters, options.lr, decoupled ? "AdamW" : "Adam"), options_(options), decoupled_(decoupled) {
  rule({});
}

FusedOptimizer::Rule Adam::rule(const GroupOptions& group) const {
  const char* name = decoupled_ ? "AdamW" : "Adam";
  const double beta1 = group.beta1.value_or(options_.beta1);
  const double beta2 = group.beta2.value_or(options_.beta2);
  const double eps = group.eps.value_or(options_.eps);
  const double decay = group.weight_decay.value_or(options_.weight_decay);
  if (group.momentum) fail(name, "has no momentum: its counterpart is beta1");
  require_fraction(name, "beta1", beta1);
  require_fraction(name, "beta2", beta2);
  require_at_least(name, "eps", eps, 0);
  require_at_least(name, "weight_decay", decay, 0);
  return {static_cast<int>(decoupled_ ? UpdateOp::adamw : UpdateOp::adam),
          {beta1, beta2, eps, decay},
          {"exp_avg", "exp_avg_sq", "step"}};
}

}  // namespace mantissa::optim
