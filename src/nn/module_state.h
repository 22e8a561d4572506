// What a Module is a handle to.
#pragma once

#include <atomic>
#include <functional>

#include "../autograd/policy/op_scope.h"
#include "../tensor/program/recorder.h"
#include "module.h"

namespace mantissa::detail {

struct ModuleState : Label {
  StateDict parameters;
  StateDict buffers;
  std::vector<std::pair<std::string, std::shared_ptr<nn::Module>>> children;
  std::unordered_map<std::string, std::size_t> child_places;
  /// For each name whose module has been replaced, the first one, which a member reference may still name.
  std::map<std::string, std::shared_ptr<nn::Module>> registered;
  std::weak_ptr<nn::Module> as_child;         // the copy that an owner holds
  std::shared_ptr<const FixedPolicy> policy;  // if the module is pinned to a dtype
  bool training = true;
  std::uint64_t revision = 0;  // counts the changes to what it computes, which outdate a recorded program
  bool stays_f32 = false;      // its own parameters, among 16-bit weights
  bool is_list = false;        // it is a Sequential, which has no ops of its own
  // A LoRA, and the layer that it has taken the place of. Handles to that layer then run the LoRA.
  std::weak_ptr<ModuleState> wrapped, wrapper;
  std::weak_ptr<ModuleState> replacement;                     // what `replace_module` has put in its place
  std::atomic<bool> was_entered = false, has_warned = false;  // since it was made or pinned

  /// Such as "blocks.0", from the outermost owner.
  std::string path() const;
  /// Warns, once, that `what` does not reach the module's own ops, unless it has been called.
  void warn_unless_entered(const char* what);
  /// Visits this module and then those inside it, each with the prefix of its paths, such as "blocks.0.".
  void visit(const std::function<void(const std::string&, ModuleState&)>& visitor, const std::string& prefix = "");
  /// Visits every parameter and buffer, under each of its paths.
  void for_each_tensor(const std::function<void(const std::string&, const Tensor&)>& action);
};

/// Makes a program that is being recorded depend on a member of a module's state.
template <class T>
void depend_on(const std::shared_ptr<ModuleState>& state, const T& member) {
  if (!recorder()) return;
  recorder()->guard(
      &member, [alive = std::weak_ptr(state), &member, seen = member] { return !alive.expired() && member == seen; });
}

/// One call of a module: the ops in its scope have the module's path, and the dtype that it is pinned to.
struct InsideModule {
  [[nodiscard]] explicit InsideModule(const std::shared_ptr<ModuleState>& state);

  WithPolicy policy;
  Place place;
  AtPlace here;
};

/// The state that a copy of a handle gets: the same one, except during `deep_copy`.
std::shared_ptr<ModuleState> state_for_copy(const std::shared_ptr<ModuleState>& state);

/// A parameter of zeros, for a layer to initialise. While `from_state_dict` builds a model, it takes up no memory.
Tensor new_parameter(const char* op, const Shape& shape);
/// Whether that is going on, so that this tensor's values are about to be replaced.
bool awaits_values(const Tensor& tensor);

/// Fails if a finite value of a floating parameter would not be finite in `dtype`.
void require_in_range(const char* op, const std::string& name, const Tensor& tensor, DType dtype);

struct ModuleAccess {
  static ModuleState& state(const nn::Module& module) { return *module.state_; }
  static const std::shared_ptr<ModuleState>& shared(const nn::Module& module) { return module.state_; }
};

}  // namespace mantissa::detail
