// How a Precision takes a model in, and lets it go.
#include <algorithm>
#include <set>

#include "../autograd/ops/ops.h"
#include "../autograd/policy/op_scope.h"
#include "../nn/module_state.h"
#include "../optim/narrow_weights.h"
#include "../optim/sharding.h"
#include "../tensor/process.h"
#include "precision_state.h"

namespace mantissa {

using namespace detail;

// A weight always passes through its precise value, so a run that changes mode loses nothing that it had kept.
// Only a frozen weight is rounded for good.
void detail::prepare_weight(const Tensor& tensor, DType target, DType usual, const amp::PrecisionOptions& options) {
  if (!is_floating(tensor.dtype())) return;
  const Bookkeeping bookkeeping;
  const Tensor value = assembled_value(tensor);
  const bool stays = tensor.dtype() == target;
  convert_in_place(tensor, target, tensor.device());
  if (!stays) tensor.copy_(value);

  WeightState& weight = weight_state(tensor);
  array_of(tensor).storage()->is_excluded = target != usual;
  ++array_of(tensor).storage()->revision;
  weight.remainder = {};
  weight.shard = {};
  weight.remainder_dtype = options.weight_update == amp::WeightUpdate::kahan ? DType::bf16 : DType::f32;
  weight.rounds_at_random = options.weight_update == amp::WeightUpdate::stochastic;
  // With no scale to keep them in range, f16 gradients would be unscaled ones.
  const bool unscaled_f16 = target == DType::f16 && options.scaler && !options.scaler->is_enabled();
  weight.wide_gradient = options.master_gradients || unscaled_f16;
  if (const auto& leaf = state_of(tensor).entry)
    leaf->grad_dtype = weight.wide_gradient ? compute_type(target) : target;
  if (keeps_remainder(tensor)) keep_remainder(tensor, value.to(DType::f32));
}

namespace {

/// Those that have been pinned, and are not yet known to have been called.
std::vector<std::weak_ptr<ModuleState>>& pinned_modules() {
  static auto* const list = new std::vector<std::weak_ptr<ModuleState>>;  // static destructors may still train
  return *list;
}

}  // namespace

void detail::warn_of_bypassed_pins(const std::function<bool(const Tensor&)>& is_trained) {
  std::vector<std::shared_ptr<ModuleState>> idle;
  {
    const std::lock_guard lock(mutex_of(Shared::pinned_modules));
    std::erase_if(pinned_modules(), [&](const std::weak_ptr<ModuleState>& each) {
      const std::shared_ptr<ModuleState> module = each.lock();
      const bool is_idle = module && module->policy && !module->was_entered;
      if (is_idle) idle.push_back(module);
      return !is_idle;
    });
  }
  for (const std::shared_ptr<ModuleState>& module : idle) {
    module->for_each_tensor([&](const std::string&, const Tensor& tensor) {
      if (is_trained(tensor)) module->warn_unless_entered("pin");
    });
  }
}

namespace amp {
namespace {

constexpr const char* setup_op = "Precision::setup";

struct Member {
  std::string name;
  Tensor tensor;
  std::optional<DType> at_least;

  DType target(const Mode& mode) const { return promote_types(mode.weights, at_least.value_or(mode.weights)); }
};

void set_up(PrecisionState& state, const std::vector<Member>& members) {
  for (const Member& member : members) {
    const TensorState& tensor = state_of(member.tensor, setup_op);
    if (tensor.entry && !tensor.entry->is_leaf()) {
      fail(setup_op, "this ", tensor.array, " is the result of ", tensor.entry->name, ", not a parameter");
    }
    state.fit(setup_op, member.tensor.device());
  }
  for (const Member& member : members)
    require_in_range(setup_op, member.name, member.tensor, member.target(*state.mode));
  for (const Member& member : members) {
    prepare_weight(member.tensor, member.target(*state.mode), state.mode->weights, state.options);
    if (state.is_held.insert(&state_of(member.tensor)).second) state.held.push_back(member.tensor);
    if (state.fp8) state.fp8->bind(member.name, member.tensor);
  }
}

}  // namespace

void pin(nn::Module& module, std::optional<DType> dtype) {
  if (dtype && (!is_floating(*dtype) || size_of(*dtype) < 2))
    fail("pin", "the dtype must be f64, f32, f16 or bf16, but is ", *dtype);
  ModuleState& state = ModuleAccess::state(module);
  ++state.revision;
  state.policy = dtype ? std::make_shared<FixedPolicy>(*dtype) : nullptr;
  state.has_warned = false;
  state.visit([](const std::string&, ModuleState& inside) { inside.was_entered = false; });
  const std::lock_guard lock(mutex_of(Shared::pinned_modules));
  std::erase_if(pinned_modules(), [](const std::weak_ptr<ModuleState>& each) { return each.expired(); });
  if (dtype) pinned_modules().push_back(ModuleAccess::shared(module));
}

void Precision::setup(nn::Module& model) {
  std::vector<std::pair<std::string, DType>> wide_paths;
  for (const std::string& path : state_->options.exclude) wide_paths.emplace_back(path, DType::f32);
  std::set<std::string> paths;
  std::map<const TensorState*, std::optional<DType>> at_least;  // a tied weight takes the widest of its paths
  ModuleAccess::state(model).visit([&](const std::string& prefix, const ModuleState& module) {
    const std::string own = prefix.substr(0, prefix.size() - 1);
    paths.insert(own);
    if (module.policy && size_of(module.policy->dtype()) >= 4) wide_paths.emplace_back(own, module.policy->dtype());
    for (const auto& [name, tensor] : module.parameters) {
      const std::string path = *paths.insert(prefix + name).first;
      std::optional<DType>& least = at_least[&state_of(tensor)];
      if (module.stays_f32 && !least) least = DType::f32;
      for (const auto& [wide, dtype] : wide_paths) {
        if (wide.empty() || path == wide || path.starts_with(wide + "."))
          least = promote_types(dtype, least.value_or(dtype));
      }
    }
  });
  for (const std::string& path : state_->options.exclude) {
    if (!paths.contains(path)) fail(setup_op, "cannot exclude \"", path, "\": the model has ", listed(paths));
  }

  std::vector<Member> members;
  for (const auto& [name, tensor] : model.named_parameters())
    members.push_back({name, tensor, at_least[&state_of(tensor)]});
  for (const auto& [name, tensor] : model.named_buffers())
    members.push_back({name, tensor, DType::f32});  // they have no masters
  set_up(*state_, members);
}

void Precision::setup(const std::vector<Tensor>& parameters) {
  if (!state_->options.exclude.empty())
    fail(setup_op, "`exclude` names the parts of a module, so setup needs the module");
  std::vector<Member> members;
  members.reserve(parameters.size());
  for (const Tensor& parameter : parameters) members.push_back({std::to_string(members.size()), parameter, {}});
  set_up(*state_, members);
}

void Precision::teardown() {
  for (const Tensor& tensor : state_->held) {
    const DType wide = promote_types(tensor.dtype(), DType::f32);
    prepare_weight(tensor, wide, wide, {});
  }
  state_->held.clear();
  state_->is_held.clear();
  if (state_->fp8) state_->fp8->unbind_all();
}

StateDict Precision::export_weights(const nn::Module& model, std::optional<DType> dtype) const {
  if (dtype && !is_floating(*dtype)) fail("Precision::export_weights", "needs a floating dtype, but got ", *dtype);
  StateDict result;
  ModuleAccess::state(model).visit([&](const std::string& prefix, const ModuleState& module) {
    for (const StateDict* kind : {&module.parameters, &module.buffers}) {
      for (const auto& [name, tensor] : *kind) {
        const bool floating = is_floating(tensor.dtype());
        const Tensor value =
            floating ? assembled_value(tensor).to(dtype.value_or(compute_type(tensor.dtype()))) : tensor;
        result.set(prefix + name, clone(value));
      }
    }
  });
  return result;
}

}  // namespace amp
}  // namespace mantissa
