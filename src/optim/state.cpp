// What an optimizer keeps for each parameter, and how that is saved and loaded.
#include <charconv>

#include "../autograd/loading.h"
#include "../autograd/ops/creation.h"
#include "../autograd/ops/ops.h"
#include "../tensor/program/recorder.h"
#include "checks.h"
#include "narrow_weights.h"
#include "sharding.h"

namespace mantissa::optim {

using namespace detail;

namespace {

/// Marks state with a shape of its own. A load cannot know that shape, so it is checked at the state's next use.
constexpr std::string_view own_shape = "own.";

/// The name that the optimizer gave itself, or else that of its class. Scopes and template arguments are left out,
/// because compilers spell them differently.
std::string kind_of(const Optimizer& optimizer) {
  if (const std::string& name = OptimizerAccess::name(optimizer); name != "Optimizer") return name;
  const std::string type = type_name(typeid(optimizer));
  return type.substr(0, type.find('<'));
}

/// Where a copy of `given` can go: into the tensor that `state` has under that name, if that fits and nothing else sees
/// it, so that a load does not hold the moments twice.
Tensor place_for(const ParameterState& state, const std::string& name, const Tensor& given) {
  const auto old = state.find(name);
  const bool is_reusable = old != state.end() && has_one_owner(old->second) && old->second.shape() == given.shape() &&
                           old->second.dtype() == given.dtype();
  return is_reusable ? old->second : zeros(given.shape(), given.dtype(), given.device());
}

}  // namespace

const Tensor& Optimizer::slot(std::size_t index, std::string_view name, bool scalar) {
  const Tensor& parameter = parameters_[index];
  const DType dtype = scalar ? DType::f64 : compute_type(parameter.dtype());
  auto found = state_[index].find(name);
  if (found == state_[index].end()) {
    const Unrecorded at_once;
    const Shape shape =
        sharding_ ? Shape{sharding_->parts_of(parameter).length(sharding_->owners->rank)} : parameter.shape();
    found = state_[index].emplace(name, zeros(scalar ? Shape{} : shape, dtype, parameter.device())).first;
  }
  convert_in_place(found->second, dtype, parameter.device());  // the parameter may have been converted since
  return found->second;
}

Tensor Optimizer::state(const Tensor& parameter, const std::string& name) { return slot(index_of(parameter), name); }

Tensor Optimizer::state(const Tensor& parameter, const std::string& name, const Shape& shape, DType dtype) {
  State& all = state_[index_of(parameter)];
  const std::string key = text(own_shape, name);
  if (!all.contains(key)) all.emplace(key, zeros(shape, dtype, parameter.device()));
  const Tensor& kept = all.at(key);
  if (kept.shape() != shape)
    fail(name_, "the state \"", name, "\" is asked for as ", dtype, shape, ", but was made or loaded as ",
         array_of(kept));
  if (kept.dtype() != dtype) require_fits(name_.c_str(), text("the state \"", name, "\""), kept, dtype);
  convert_in_place(kept, dtype, parameter.device());
  return kept;
}

Tensor Optimizer::register_state(const std::string& name, const Tensor& initial) {
  array_of(initial, "register_state");
  if (name.empty() || registered_.contains(name)) fail("register_state", "the name \"", name, "\" is empty or taken");
  return registered_.emplace(name, clone(initial.detach())).first->second;
}

std::int64_t Optimizer::step_count() const { return static_cast<std::int64_t>(steps_.item()); }

StateDict Optimizer::state_dict() const {
  if (sharding_) sharding_->owners->assemble(text(step_count()));  // parts from different steps would make no whole
  StateDict result{{"step_count", clone(steps_)}};
  for (std::size_t g = 0; g < groups_.size(); ++g)
    result.set(text("param_groups.", g, ".lr"), clone(groups_[g].learning_rate));
  for (std::size_t p = 0; p < parameters_.size(); ++p) {
    const Tensor& parameter = parameters_[p];
    for (const auto& [name, tensor] : sharding_ ? sharding_->assembled(parameter, state_[p]) : state_[p])
      result.set(text("state.", p, ".", name), sharding_ ? tensor : clone(tensor));
    if (is_narrow(parameter) && held_remainder(parameter).defined())
      result.set(text("master.", p), assembled_value(parameter));
  }
  for (const auto& [name, tensor] : registered_) result.set("registered." + name, clone(tensor));
  result.set("kind." + kind_of(*this), ones({}, DType::f64));
  return result;
}

void Optimizer::check_state(std::size_t parameter, const State& state) const {
  for (const auto& [name, tensor] : state) {
    if (name.starts_with(own_shape) ||
        (tensor.shape() == parameters_[parameter].shape() && is_floating(tensor.dtype())))
      continue;
    fail("load_state_dict", "state.", parameter, ".", name, " is ", array_of(tensor), ", but the parameter is ",
         array_of(parameters_[parameter]));
  }
}

void Optimizer::load_state_dict(const StateDict& state) {
  const char* op = "load_state_dict";
  const Bookkeeping bookkeeping;
  // State is made on first use, so the keys to expect are the fixed ones, and those given for a parameter that exists.
  StateDict wanted{{"step_count", steps_}};
  for (std::size_t g = 0; g < groups_.size(); ++g)
    wanted.set(text("param_groups.", g, ".lr"), groups_[g].learning_rate);
  for (const auto& [name, tensor] : registered_) wanted.set("registered." + name, tensor);
  std::vector<State> loaded(parameters_.size());
  std::vector<Tensor> masters(parameters_.size());
  std::string other_kind;
  for (const auto& [key, tensor] : state) {
    if (key.starts_with("kind.")) {
      wanted.set(key, tensor);
      if (const std::string own = kind_of(*this); key.substr(5) != own)
        other_kind =
            text("the state is that of ", key.substr(5), ", but this optimizer is ", own, ", so nothing was loaded");
    }
    const char* end = key.data() + key.size();
    std::size_t p = parameters_.size();
    const char* rest = std::from_chars(key.data() + (key.find('.') + 1), end, p).ptr;
    if (p >= parameters_.size()) continue;
    if (key.starts_with("state.") && rest != end && *rest == '.') {
      wanted.set(key, tensor);
      const std::string name(rest + 1, end);
      if (!name.starts_with(own_shape)) require_fits(op, key, tensor, compute_type(parameters_[p].dtype()));
      loaded[p].emplace(name, tensor);
    } else if (key.starts_with("master.") && rest == end && is_floating(tensor.dtype())) {
      wanted.set(key, parameters_[p]);
      require_fits(op, key, tensor, DType::f32);
      masters[p] = tensor.to(DType::f32);
    }
  }
  try {
    require_same_keys(op, wanted, state);
    for (std::size_t p = 0; p < parameters_.size(); ++p) check_state(p, loaded[p]);
  } catch (const Error& error) {
    if (other_kind.empty()) throw;
    other_kind += text("\n", error.what());  // the cause first, and then the keys that differ because of it
  }
  if (!other_kind.empty()) fail(op, other_kind);
  for (const auto& [key, tensor] : state) {
    if (key.starts_with("registered.") || key.find(own_shape) != std::string::npos) continue;
    if (key == "step_count" || key.ends_with(".lr") || key.ends_with(".step")) {
      if (tensor.dim() == 0) require_at_least(op, key.c_str(), tensor.item(), 0);
    }
  }

  std::vector<std::pair<Tensor, Tensor>> copies;  // all of them get their memory before the first is made
  for (const auto& [name, tensor] : registered_) {
    const Tensor& given = state.at("registered." + name);
    require_fits(op, "registered." + name, given, tensor.dtype());
    copies.emplace_back(tensor, given.to(tensor.device()));
  }
  for (std::size_t p = 0; p < parameters_.size(); ++p) {
    if (sharding_) loaded[p] = sharding_->own_part(parameters_[p], loaded[p]);
    for (auto& [name, tensor] : loaded[p])
      tensor = copies.emplace_back(place_for(state_[p], name, tensor), tensor).first;
  }

  for (const auto& [place, given] : copies) place.copy_(given);
  steps_.copy_(state.at("step_count"));
  for (std::size_t g = 0; g < groups_.size(); ++g) set_lr(state.at(text("param_groups.", g, ".lr")).item(), g);
  state_ = std::move(loaded);
  std::size_t dropped = 0;
  for (std::size_t p = 0; p < parameters_.size(); ++p) {
    if (!masters[p].defined()) continue;
    if (keeps_remainder(parameters_[p])) {
      keep_remainder(parameters_[p], masters[p]);
      if (sharding_) sharding_->own_part(parameters_[p]);  // which drops the rest
    } else {
      ++dropped;
    }
  }
  if (dropped > 0)
    warn(text(name_, "::load_state_dict: these weights have no use for masters, so the ", dropped,
              " saved ones are dropped"));
}

}  // namespace mantissa::optim
