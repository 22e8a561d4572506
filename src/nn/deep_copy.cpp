// A module's own copy constructor copies all its members, but those are handles. So while that constructor runs, each
// new handle to a tensor or a module is pointed to a twin of what the old one has.
#include "deep_copy.h"

#include <algorithm>
#include <deque>
#include <set>

#include "../autograd/compile/variable_log.h"
#include "../tensor/kernels.h"
#include "lora.h"
#include "module_state.h"
#include "norms.h"
#include "recurrent.h"

namespace mantissa::detail {
namespace {

constexpr const char* copy_op = "deep_copy";

template <class... Modules>
std::vector<Copier> copiers_of() {
  return {Copier::of<Modules>()...};
}

std::vector<Copier> built_in_copiers() {
  using namespace nn;  // NOLINT(google-build-using-namespace)
  return copiers_of<Module, Sequential, Linear, LoRA, Conv1d, Conv2d, ConvTranspose2d, Embedding, LayerNorm, RMSNorm,
                    BatchNorm, GroupNorm, LSTM, GRU, MaxPool2d, AvgPool2d, AdaptiveAvgPool2d, Dropout, Flatten, ReLU,
                    LeakyReLU, Tanh, Sigmoid, SiLU, GELU, GELUTanh, Softplus>();
}

class DeepCopy;
constinit thread_local DeepCopy* copying = nullptr;

class DeepCopy {
 public:
  explicit DeepCopy(std::vector<Copier> copiers) : copiers_(std::move(copiers)) {
    std::ranges::move(built_in_copiers(), std::back_inserter(copiers_));
  }

  std::shared_ptr<nn::Module> run(const nn::Module& root) {
    if (typeid(root) != *copiers_.front().type) {
      fail(copy_op, "the module is a ", type_name(typeid(root)), ", but was passed as a ",
           type_name(*copiers_.front().type), ", which would lose its type: cast it first");
    }
    std::shared_ptr<nn::Module> result = copy_of(root, false);
    for (std::size_t i = 0; i < originals_.size(); ++i) fill_in(*originals_[i]);  // which may add to the list
    for (const ModuleState* original : originals_) link(*original);
    return result;
  }

  /// For the copy constructor of a Module. The first after `copy_of` is the object's own, and the rest its members'.
  std::shared_ptr<ModuleState> module_twin(const std::shared_ptr<ModuleState>& original) {
    if (!std::exchange(starts_object_, false)) held_by_value_.insert(original.get());
    std::shared_ptr<ModuleState>& twin = modules_[original.get()];
    if (twin) return twin;
    twin = std::make_shared<ModuleState>();
    originals_.push_back(original.get());
    return modules_[twin.get()] = twin;
  }

 private:
  /// A module that a member has a handle to is computed through that handle, so its owner's list can do without its
  /// type.
  std::shared_ptr<nn::Module> copy_of(const nn::Module& module, bool is_member) {
    auto copier = std::ranges::find_if(copiers_, [&](const Copier& each) { return *each.type == typeid(module); });
    if (copier == copiers_.end() && !is_member) {
      const std::string type = type_name(typeid(module));
      fail(copy_op, "\"", ModuleAccess::state(module).path(), "\" is a ", type,
           " in a Sequential, whose type has to be named: nn::deep_copy<", type, ">(model)");
    }
    std::exception_ptr failure;  // a handle's constructor must not throw
    const Scoped modules(copying, this);
    const Redirection tensors([&](Handle::State& state) {
      try {
        state = tensor_twin(state);
      } catch (...) {
        failure = std::current_exception();
      }
    });
    starts_object_ = true;
    std::shared_ptr<nn::Module> copy = (copier != copiers_.end() ? *copier : Copier::of<nn::Module>()).copy(module);
    if (failure) std::rethrow_exception(failure);
    return copy;
  }

  Handle::State tensor_twin(const Handle::State& original) {
    if (const auto known = tensors_.find(original); known != tensors_.end()) return known->second;
    if (original->entry && !original->entry->is_leaf())
      fail(copy_op, "the module holds a ", original->array, " that ", original->entry->name,
           " computed: keep its detach()");
    const Array& values = original->array;
    std::shared_ptr<Storage>& storage = storages_[values.storage()];  // views of one storage stay views of one
    if (!storage) storage = clone(Array(values.storage(), values.dtype())).storage();
    storage->is_weight = values.storage()->is_weight;
    storage->is_excluded = values.storage()->is_excluded;
    const Tensor twin = wrap(values.rebased(storage, values.dtype()));
    if (original->entry) state_of(twin.requires_grad_()).entry->grad_dtype = original->entry->grad_dtype;
    if (original->weight) {
      WeightState& weight = weight_state(twin) = *original->weight;
      weight.shard = {};  // a part of the masters is of no use to the copy
      if (weight.remainder.defined()) weight.remainder = wrap(clone(array_of(weight.remainder)));
    }
    tensors_[Access::state(twin)] = Access::state(twin);
    return tensors_[original] = Access::state(twin);
  }

  void fill_in(const ModuleState& original) {
    ModuleState& twin = *modules_.at(&original);
    for (const auto kind : {&ModuleState::parameters, &ModuleState::buffers}) {
      for (const auto& [name, tensor] : original.*kind)
        (twin.*kind).set(name, Access::wrap(tensor_twin(Access::state(tensor))));
    }
    for (const auto& [name, child] : original.children) {
      const ModuleState& inner = ModuleAccess::state(*child);
      const std::shared_ptr<ModuleState> wrapped = inner.wrapped.lock();
      const bool is_member = held_by_value_.contains(&inner) || held_by_value_.contains(wrapped.get());
      if (!original.is_list && !is_member) {
        fail(copy_op, "no member is a handle to the module \"", inner.path(),
             "\". A reference or a pointer to it would still lead to the original: hold it by value");
      }
      twin.children.emplace_back(name, copy_of(*child, !original.is_list));
      ModuleAccess::state(*twin.children.back().second).as_child = twin.children.back().second;
    }
    twin.child_places = original.child_places;
    twin.policy = original.policy;
    twin.training = original.training;
    twin.stays_f32 = original.stays_f32;
    twin.is_list = original.is_list;
  }

  /// What points out of the copied modules is left empty.
  void link(const ModuleState& original) {
    auto twin_of = [&](const auto& weak) {
      const auto found = modules_.find(weak.lock().get());
      return found == modules_.end() ? nullptr : found->second;
    };
    ModuleState& twin = *modules_.at(&original);
    static_cast<Label&>(twin) = {original.own_name, twin_of(original.owner)};
    twin.wrapped = twin_of(original.wrapped);
    twin.wrapper = twin_of(original.wrapper);
  }

  std::vector<Copier> copiers_;
  // These lead from each original to its twin, and from a twin to itself.
  std::map<const Label*, std::shared_ptr<ModuleState>> modules_;
  std::map<Handle::State, Handle::State> tensors_;
  std::map<std::shared_ptr<Storage>, std::shared_ptr<Storage>> storages_;
  std::deque<const ModuleState*> originals_;
  std::set<const ModuleState*> held_by_value_;
  bool starts_object_ = false;
};

}  // namespace

std::shared_ptr<ModuleState> state_for_copy(const std::shared_ptr<ModuleState>& state) {
  return copying ? copying->module_twin(state) : state;
}

std::shared_ptr<nn::Module> deep_copy(const nn::Module& module, std::vector<Copier> copiers) {
  refuse_in_recording(copy_op, "copying a model", "copy it before the call");
  const Bookkeeping bookkeeping;
  return DeepCopy(std::move(copiers)).run(module);
}

}  // namespace mantissa::detail
