#include <set>

#include "../autograd/loading.h"
#include "../autograd/ops/creation.h"
#include "../tensor/program/recorder.h"
#include "module_state.h"

namespace mantissa {

using namespace detail;

void ModuleState::visit(const std::function<void(const std::string&, ModuleState&)>& visitor,
                        const std::string& prefix) {
  visitor(prefix, *this);
  for (const auto& [name, child] : children) ModuleAccess::state(*child).visit(visitor, prefix + name + ".");
}

void ModuleState::for_each_tensor(const std::function<void(const std::string&, const Tensor&)>& action) {
  visit([&](const std::string& prefix, const ModuleState& module) {
    for (const StateDict* kind : {&module.parameters, &module.buffers}) {
      for (const auto& [name, tensor] : *kind) action(prefix + name, tensor);
    }
  });
}

void detail::require_in_range(const char* op, const std::string& name, const Tensor& tensor, DType dtype) {
  if (is_floating(tensor.dtype()))
    require_fits(op, "parameter " + name, tensor, dtype, ": exclude it, or use a mode with more range");
}

namespace nn {
namespace {

void require_new_name(const char* op, const ModuleState& state, const std::string& name) {
  if (name.empty() || name.find('.') != std::string::npos) {
    fail(op, "a name must not be empty or contain a dot, but is \"", name, "\"");
  }
  if (state.parameters.contains(name) || state.buffers.contains(name) || state.child_places.contains(name)) {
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

}  // namespace

Module::Module() : state_(std::make_shared<ModuleState>()) {}

Module::Module(const Module& other) : state_(state_for_copy(other.state_)) {}

Module& Module::operator=(const Module& other) {
  if (this == &other) return *this;
  if (state_ != other.state_ && !state_->as_child.expired() && other.state_->as_child.expired()) {
    fail("Module", "assigning to a registered module would leave the new one out of parameters(): write ",
         "member = owner.replace_module(name, module)");
  }
  if (state_ != other.state_) ++state_->revision;  // a program may have reached the old state through this handle
  state_ = other.state_;
  return *this;
}

std::vector<Tensor> Module::parameters() const {
  std::vector<Tensor> result;
  for (const auto& [name, tensor] : named_parameters()) result.push_back(tensor);
  return result;
}

StateDict Module::named_parameters() const { return distinct(*state_, &ModuleState::parameters); }

StateDict Module::named_buffers() const { return distinct(*state_, &ModuleState::buffers); }

std::vector<std::pair<std::string, Module&>> Module::named_modules() const {
  std::vector<std::pair<std::string, Module&>> result;
  std::set<const ModuleState*> seen;
  const std::function<void(const std::string&, Module&)> add = [&](const std::string& path, Module& module) {
    if (!seen.insert(module.state_.get()).second) return;
    result.emplace_back(path, module);
    for (const auto& [name, child] : module.state_->children) add(path.empty() ? name : text(path, ".", name), *child);
  };
  add("", const_cast<Module&>(*this));
  return result;
}

StateDict Module::state_dict() const {
  StateDict result;
  state_->for_each_tensor([&](const std::string& path, const Tensor& tensor) { result.set(path, tensor.detach()); });
  return result;
}

void Module::to(DType dtype) {
  if (!is_floating(dtype)) fail("Module::to", "needs a floating dtype, but got ", dtype);
  state_->for_each_tensor([&](const std::string&, const Tensor& tensor) {
    if (is_floating(tensor.dtype())) convert_in_place(tensor, dtype, tensor.device());
  });
}

void Module::to(Device device) {
  state_->for_each_tensor(
      [&](const std::string&, const Tensor& tensor) { convert_in_place(tensor, tensor.dtype(), device); });
}

void Module::zero_grad() {
  for (const Tensor& parameter : parameters()) parameter.zero_grad();
}

Module& Module::requires_grad_(bool wanted) {
  for (const Tensor& parameter : parameters()) {
    parameter.requires_grad_(wanted);
    if (!wanted) parameter.zero_grad();  // or an optimizer would go on applying the last one
  }
  return *this;
}

void Module::train(bool on) {
  depend_on(state_, state_->training);  // as it was at the start of the recording
  state_->training = on;
  if (recorder()) {
    recorder()->effect([module = std::weak_ptr(state_), on] {
      if (const auto state = module.lock()) state->training = on;
    });
  }
  for (const auto& [name, child] : state_->children) child->train(on);
}

bool Module::is_training() const {
  depend_on(state_, state_->training);
  return state_->training;
}

Tensor Module::register_parameter(const std::string& name, const Tensor& value) {
  require_new_name("register_parameter", *state_, name);
  const TensorState& given = state_of(value, "register_parameter");
  const bool is_parameter = given.entry ? given.entry->is_leaf() : given.weight && given.weight->is_frozen;
  Tensor result = is_parameter ? value : parameter(value);
  state_->parameters.set(name, result);
  return result;
}

Tensor Module::register_buffer(const std::string& name, const Tensor& value) {
  require_new_name("register_buffer", *state_, name);
  Tensor result = state_of(value, "register_buffer").entry ? value.detach() : value;
  state_->buffers.set(name, result);
  return result;
}

Module& Module::adopt(const std::string& name, std::shared_ptr<Module> module, bool replaces) {
  const char* op = replaces ? "replace_module" : "register_module";
  if (!replaces) require_new_name(op, *state_, name);
  if (const std::size_t dot = name.find('.'); dot != std::string::npos) {
    if (const auto first = state_->child_places.find(name.substr(0, dot)); first != state_->child_places.end())
      return state_->children[first->second].second->adopt(name.substr(dot + 1), std::move(module), true);
  }
  if (replaces && !state_->child_places.contains(name)) fail(op, "the module has no module named \"", name, "\"");
  module->state_->visit([&](const std::string&, const ModuleState& inside) {
    if (&inside == state_.get()) fail(op, "\"", name, "\" would make the module contain itself");
  });
  // A layer that came as a plain Module, as from another Sequential, lost its type in the copy. Its owner still has it.
  const Module& given = *module;
  if (const auto whole = module->state_->as_child.lock(); whole && typeid(given) == typeid(Module)) module = whole;

  ++state_->revision;
  std::shared_ptr<Module> old;  // outlives the uses of `name`, which may be a string of its own
  if (replaces) {
    old = std::exchange(state_->children[state_->child_places.at(name)].second, module);
    ++old->state_->revision;
    old->state_->replacement = module->state_;
    if (old->state_->as_child.lock() == old) old->state_->as_child.reset();
    if (old->state_->owner.lock() == state_) old->state_->owner.reset();
    state_->registered.try_emplace(name, old);
    if (const auto wrapped = old->state_->wrapped.lock(); wrapped && wrapped->wrapper.lock() == old->state_) {
      wrapped->wrapper.reset();
      ++wrapped->revision;
      if (wrapped->owner.lock() == old->state_) wrapped->owner.reset();
    }
    // The owner's members are still handles to the layer, or to the LoRA that had it before.
    const auto wrapped = module->state_->wrapped.lock();
    if (wrapped && (wrapped == old->state_ || wrapped == old->state_->wrapped.lock())) {
      wrapped->wrapper = module->state_;
      if (wrapped->owner.expired()) static_cast<Label&>(*wrapped) = {"base_layer", module->state_};
    }
  } else {
    state_->children.emplace_back(name, module);
    state_->child_places.emplace(name, state_->children.size() - 1);
  }
  module->state_->as_child = module;
  module->state_->replacement.reset();
  if (module->state_->owner.expired()) static_cast<Label&>(*module->state_) = {name, state_};
  return *module;
}

}  // namespace nn
}  // namespace mantissa
