// How a Precision takes a model in, and lets it go.
#include <algorithm>
#include <set>

#include "../autograd/op_scope.h"
#include "../autograd/ops.h"
#include "../nn/module_state.h"
#include "../optim/narrow_weights.h"
#include "precision_state.h"

namespace mantissa {

using namespace detail;

// A weight always passes through its precise value, so a run that changes mode loses nothing that it had kept.
void detail::prepare_weight(const Tensor& tensor, DType dtype, bool excluded, const amp::PrecisionOptions& options) {
  if (!is_floating(tensor.dtype())) return;
  const Scoped modes(thread_state(), {.grad_enabled = false});
  const Tensor value = precise_value(tensor);
  const DType target = excluded ? compute_type(dtype) : dtype;
  const bool stays = tensor.dtype() == target;
  convert_in_place(tensor, target, tensor.device());
  if (!stays) tensor.copy_(value);

  WeightState& weight = weight_state(tensor);
  weight.excluded = target != dtype;
  weight.remainder = {};
  weight.remainder_dtype = options.weight_update == amp::WeightUpdate::kahan ? DType::bf16 : DType::f32;
  weight.rounds_at_random = options.weight_update == amp::WeightUpdate::stochastic;
  if (const std::shared_ptr<Entry>& leaf = state_of(tensor).entry) {
    leaf->grad_dtype = options.master_gradients ? compute_type(target) : target;
    if (is_narrow(tensor)) keep_remainder(tensor, value.to(DType::f32));
  }
}

namespace amp {
namespace {

constexpr const char* setup_op = "Precision::setup";

struct Member {
  std::string name;
  Tensor tensor;
  bool excluded;
};

void set_up(PrecisionState& state, const std::vector<Member>& members) {
  for (const Member& member : members) {
    const TensorState& tensor = state_of(member.tensor, setup_op);
    if (tensor.entry && !tensor.entry->is_leaf()) {
      fail(setup_op, "this ", tensor.array, " is the result of ", tensor.entry->name, ", not a parameter");
    }
    state.fit(setup_op, member.tensor.device());
  }
  std::set<const TensorState*> held;
  for (const Tensor& tensor : state.held) held.insert(&state_of(tensor));
  for (const Member& member : members) {
    prepare_weight(member.tensor, state.mode->weights, member.excluded, state.options);
    if (held.insert(&state_of(member.tensor)).second) state.held.push_back(member.tensor);
    if (state.fp8) state.fp8->bind(member.name, member.tensor);
  }
}

}  // namespace

void pin(nn::Module& module, std::optional<DType> dtype) {
  if (dtype && (!is_floating(*dtype) || size_of(*dtype) < 2))
    fail("pin", "the dtype must be f64, f32, f16 or bf16, but is ", *dtype);
  ModuleAccess::state(module).policy = dtype ? std::make_shared<FixedPolicy>(*dtype) : nullptr;
}

void Precision::setup(nn::Module& model) {
  std::vector<std::string> excluded = state_->options.exclude;
  std::set<std::string> paths;
  std::set<const TensorState*> kept_wide;  // a tied weight is excluded if any of its paths is
  auto is_excluded = [&](const std::string& path) {
    return std::ranges::any_of(
        excluded, [&](const std::string& e) { return e.empty() || path == e || path.starts_with(e + "."); });
  };
  ModuleAccess::state(model).visit([&](const std::string& prefix, const ModuleState& module) {
    const std::string path = prefix.substr(0, prefix.size() - 1);
    paths.insert(path);
    if (module.policy && size_of(module.policy->dtype()) >= 4) excluded.push_back(path);
    for (const auto& [name, tensor] : module.parameters) {
      paths.insert(prefix + name);
      if (is_excluded(prefix + name)) kept_wide.insert(&state_of(tensor));
    }
  });
  for (const std::string& path : state_->options.exclude) {
    if (paths.contains(path)) continue;
    std::string known;
    for (const std::string& other : paths) known += text(known.empty() ? "" : ", ", other);
    fail(setup_op, "cannot exclude \"", path, "\": the model has ", known);
  }

  std::vector<Member> members;
  for (const auto& [name, tensor] : model.named_parameters())
    members.push_back({name, tensor, kept_wide.contains(&state_of(tensor))});
  for (const auto& [name, tensor] : model.named_buffers())
    members.push_back({name, tensor, true});  // nothing keeps their low bits
  set_up(*state_, members);
}

void Precision::setup(const std::vector<Tensor>& parameters) {
  if (!state_->options.exclude.empty())
    fail(setup_op, "`exclude` names the parts of a module, so setup needs the module");
  std::vector<Member> members;
  members.reserve(parameters.size());
  for (const Tensor& parameter : parameters) members.push_back({std::to_string(members.size()), parameter, false});
  set_up(*state_, members);
}

void Precision::teardown() {
  for (const Tensor& tensor : state_->held)
    prepare_weight(tensor, promote_types(tensor.dtype(), DType::f32), false, {});
  state_->held.clear();
  if (state_->fp8) state_->fp8->unbind_all();
}

StateDict Precision::export_weights(const nn::Module& model, std::optional<DType> dtype) const {
  if (dtype && !is_floating(*dtype)) fail("Precision::export_weights", "needs a floating dtype, but got ", *dtype);
  StateDict result;
  ModuleAccess::state(model).visit([&](const std::string& prefix, const ModuleState& module) {
    for (const StateDict* kind : {&module.parameters, &module.buffers}) {
      for (const auto& [name, tensor] : *kind) {
        const bool floating = is_floating(tensor.dtype());
        const Tensor value = floating ? precise_value(tensor).to(dtype.value_or(compute_type(tensor.dtype()))) : tensor;
        result.set(prefix + name, clone(value));
      }
    }
  });
  return result;
}

}  // namespace amp
}  // namespace mantissa
