#include <algorithm>
#include <set>

#include "../autograd/creation.h"
#include "../autograd/tape.h"
#include "module_state.h"

namespace mantissa {

using namespace detail;

void ModuleState::visit(const std::function<void(const std::string&, ModuleState&)>& visitor,
                        const std::string& prefix) {
  visitor(prefix, *this);
  for (const auto& [name, child] : children) ModuleAccess::state(*child).visit(visitor, prefix + name + ".");
}

namespace nn {
namespace {

void require_new_name(const char* op, const ModuleState& state, const std::string& name) {
  if (name.empty() || name.find('.') != std::string::npos) {
    fail(op, "a name must not be empty or contain a dot, but is \"", name, "\"");
  }
  if (state.parameters.contains(name) || state.buffers.contains(name) ||
      std::ranges::any_of(state.children, [&](const auto& child) { return child.first == name; })) {
    fail(op, "the module already has a member named \"", name, "\"");
  }
}

/// One kind of tensor from all modules, each under its first path.
StateDict distinct(ModuleState& root, StateDict ModuleState::*kind) {
  StateDict result;
  std::set<const TensorState*> seen;
  root.visit([&](const std::string& prefix, const ModuleState& module) {
    for (const auto& [name, tensor] : module.*kind) {
      if (seen.insert(&state_of(tensor)).second) result.set(prefix + name, tensor);
    }
  });
  return result;
}

template <class Action>
void for_each_tensor(ModuleState& root, const Action& action) {
  root.visit([&](const std::string& prefix, const ModuleState& module) {
    for (const StateDict* kind : {&module.parameters, &module.buffers}) {
      for (const auto& [name, tensor] : *kind) action(prefix + name, tensor);
    }
  });
}

}  // namespace

Module::Module() : state_(std::make_shared<ModuleState>()) {}

Tensor Module::operator()(const Tensor& x) { return forward(x); }

Tensor Module::forward(const Tensor& /*x*/) {
  fail("Module", "this module does not override Tensor forward(const Tensor&)");
}

std::vector<Tensor> Module::parameters() const {
  std::vector<Tensor> result;
  for (const auto& [name, tensor] : named_parameters()) result.push_back(tensor);
  return result;
}

StateDict Module::named_parameters() const { return distinct(*state_, &ModuleState::parameters); }

StateDict Module::named_buffers() const { return distinct(*state_, &ModuleState::buffers); }

StateDict Module::state_dict() const {
  StateDict result;
  for_each_tensor(*state_, [&](const std::string& path, const Tensor& tensor) { result.set(path, tensor.detach()); });
  return result;
}

void Module::load_state_dict(const StateDict& state) {
  const StateDict own = state_dict();
  require_same_keys("load_state_dict", own, state);
  const NoGrad no_grad;
  for (const auto& [path, tensor] : own) tensor.copy_(state.at(path));
}

void Module::to(DType dtype) {
  if (!is_floating(dtype)) fail("Module::to", "needs a floating dtype, but got ", dtype);
  for_each_tensor(*state_, [&](const std::string&, const Tensor& tensor) {
    if (is_floating(tensor.dtype())) convert_in_place(tensor, dtype, tensor.device());
  });
}

void Module::to(Device device) {
  for_each_tensor(*state_,
                  [&](const std::string&, const Tensor& tensor) { convert_in_place(tensor, tensor.dtype(), device); });
}

void Module::zero_grad() {
  for (const Tensor& parameter : parameters()) parameter.zero_grad();
}

void Module::train(bool on) {
  state_->visit([on](const std::string&, ModuleState& module) { module.training = on; });
}

bool Module::is_training() const { return state_->training; }

Tensor Module::register_parameter(const std::string& name, const Tensor& value) {
  require_new_name("register_parameter", *state_, name);
  const std::shared_ptr<Entry>& entry = state_of(value, "register_parameter").entry;
  Tensor result = entry && entry->is_leaf() ? value : parameter(value);
  state_->parameters.set(name, result);
  return result;
}

Tensor Module::register_buffer(const std::string& name, const Tensor& value) {
  require_new_name("register_buffer", *state_, name);
  Tensor result = state_of(value, "register_buffer").entry ? value.detach() : value;
  state_->buffers.set(name, result);
  return result;
}

void Module::adopt(const std::string& name, std::shared_ptr<Module> module) {
  require_new_name("register_module", *state_, name);
  module->state_->visit([&](const std::string&, const ModuleState& inside) {
    if (&inside == state_.get()) fail("register_module", "\"", name, "\" would make the module contain itself");
  });
  state_->children.emplace_back(name, std::move(module));
}

}  // namespace nn
}  // namespace mantissa
