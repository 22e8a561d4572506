// Calling a module, which is how its ops come to know where they are.
#include <algorithm>

#include "module_state.h"

namespace mantissa {

using namespace detail;

namespace {

/// A module that runs without one of its owners having been called shows that the owner's `forward` was bypassed.
void check_owners(const ModuleState& module, const Policy* policy) {
  for (auto label = module.owner.lock(); label; label = label->owner.lock()) {
    auto& owner = const_cast<ModuleState&>(static_cast<const ModuleState&>(*label));
    if (owner.was_entered || owner.has_warned || module.wrapper.lock().get() == &owner) continue;
    if (owner.policy) owner.warn_unless_entered("pin");
    if (policy && policy->keep && !owner.is_list && std::ranges::count(policy->keep->names, owner.path()) > 0)
      owner.warn_unless_entered("keep_f32");
  }
}

/// An owner that runs the old module, and never the new one, still has a member that is a handle to the old.
void check_replacement(const ModuleState& module) {
  const std::shared_ptr<ModuleState> fresh = module.replacement.lock();
  const std::shared_ptr<const Label> owner = fresh ? fresh->owner.lock() : nullptr;
  if (!owner || fresh->was_entered || fresh->wrapped.lock().get() == &module) return;
  if (!static_cast<const ModuleState&>(*owner).was_entered || fresh->has_warned.exchange(true)) return;
  warn(text("replace_module: \"", fresh->path(), "\" was replaced, but its owner still runs the old module, which is ",
            "neither trained nor saved. Assign the result to the member: net.head = net.replace_module(...)"));
}

const Policy* policy_inside(const std::shared_ptr<ModuleState>& state) {
  depend_on(state, state->revision);
  check_replacement(*state);
  const Policy* outer = thread_state().policy;
  if (!state->was_entered || (outer && outer->keep)) {
    check_owners(*state, outer);
    state->was_entered = true;
  }
  const bool in_fp64_mode = thread_state().default_dtype.has_value();
  return state->policy && !in_fp64_mode ? state->policy.get() : outer;
}

}  // namespace

InsideModule::InsideModule(const std::shared_ptr<ModuleState>& state)
    : policy(policy_inside(state)),
      place(state.get(), true),
      here(state->owner.expired() ? thread_state().place : &place) {}

std::string ModuleState::path() const {
  const std::shared_ptr<const Label> above = owner.lock();
  const std::string start = above ? static_cast<const ModuleState&>(*above).path() : "";
  return !above ? "" : start.empty() ? own_name : start + "." + own_name;
}

void ModuleState::warn_unless_entered(const char* what) {
  if (was_entered || has_warned.exchange(true)) return;
  warn(
      text(what, ": ", path().empty() ? "the model" : text("the module \"", path(), "\""),
           " is in use, but has never been called, so this does not apply to its own ops. Call module(x), and not its ",
           "forward. For other arguments, derive from nn::Callable, or wrap the function's body in inside()"));
}

std::shared_ptr<InsideModule> nn::Module::enter() const { return std::make_shared<InsideModule>(state_); }

Tensor nn::Module::operator()(const Tensor& x) const {
  const InsideModule call(state_);
  return const_cast<Module&>(*this).forward(x);  // as with a Tensor, const protects only the handle
}

Tensor nn::Module::forward(const Tensor& /*x*/) {
  fail("Module", "the ", type_name(typeid(*this)), state_->path().empty() ? "" : text(" at \"", state_->path(), "\""),
       " does not override Tensor forward(const Tensor&), which a Sequential or a plain Module calls");
}

}  // namespace mantissa
