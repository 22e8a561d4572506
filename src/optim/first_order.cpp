// The settings of SGD, Adam and AdamW, and the state that each keeps. Their arithmetic is in tensor/kinds/update.h.
#include "checks.h"
#include "fused_update.h"
#include "moments.h"

namespace mantissa::detail {

void FusedOptimizer::check_group(const optim::GroupOptions& options) const { rule(options); }

void FusedOptimizer::check_state(std::size_t parameter, const ParameterState& state) const {
  if (state.empty()) return;  // it has had no gradient yet
  StateDict wanted;
  StateDict given;
  const auto names = rule(group_options(group_of(parameters_[parameter]))).state;
  for (std::size_t s = 0; s < names.size(); ++s) {
    if (names[s]) wanted.set(text("state.", parameter, ".", names[s]), s == 2 ? steps_ : parameters_[parameter]);
  }
  for (const auto& [name, tensor] : state) given.set(text("state.", parameter, ".", name), tensor);
  if (names[1] && has_block_moments(state))
    wanted.set(text("state.", parameter, ".", moment_scales_key), wrap(room_for_moment_scales(parameters_[parameter])));
  for (const auto& [name, tensor] : state) {
    const bool is_code = name == "exp_avg_sq" && tensor.dtype() == DType::u8;
    if (is_floating(tensor.dtype()) || is_code) continue;
    fail("load_state_dict", "state.", parameter, ".", name, " must be floating, but is ", array_of(tensor));
  }
  require_same_keys("load_state_dict", wanted, given);
}

}  // namespace mantissa::detail

namespace mantissa::optim {

using namespace detail;

SGD::SGD(const std::vector<Tensor>& parameters, const SGDOptions& options)
    : FusedOptimizer(parameters, options.lr, "SGD"), options_(options) {
  rule({});
}

FusedRule SGD::rule(const GroupOptions& group) const {
  const double momentum = group.momentum.value_or(options_.momentum);
  const double decay = group.weight_decay.value_or(options_.weight_decay);
  if (group.beta1 || group.beta2 || group.eps) fail("SGD", "has no beta1, beta2 or eps");
  require_at_least("SGD", "momentum", momentum, 0);
  require_at_least("SGD", "weight_decay", decay, 0);
  if (options_.nesterov && momentum == 0) fail("SGD", "nesterov needs a momentum above 0");
  return {{UpdateOp::sgd, {.decay = decay, .momentum = momentum, .nesterov = options_.nesterov}},
          {momentum != 0 ? "momentum_buffer" : nullptr}};
}

Adam::Adam(const std::vector<Tensor>& parameters, const AdamOptions& options, bool decoupled)
    : FusedOptimizer(parameters, options.lr, decoupled ? "AdamW" : "Adam"), options_(options), decoupled_(decoupled) {
  rule({});
}

FusedRule Adam::rule(const GroupOptions& group) const {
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
  return {{decoupled_ ? UpdateOp::adamw : UpdateOp::adam, {.decay = decay, .beta1 = beta1, .beta2 = beta2, .eps = eps}},
          {"exp_avg", "exp_avg_sq", "step"},
          options_.moments};
}

}  // namespace mantissa::optim
