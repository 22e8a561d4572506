// Giving a module the values of a StateDict.
#include "loading.h"

#include <cstdlib>
#include <set>

#include "../autograd/loading.h"
#include "../autograd/ops/creation.h"
#include "../autograd/ops/ops.h"
#include "module_state.h"

namespace mantissa {

using namespace detail;

namespace {

/// While a model is being built, the parameters whose initialisation has been left out.
constinit thread_local std::vector<std::weak_ptr<TensorState>>* uninitialised = nullptr;

/// A tensor of a module, and the key under which a dict has its value.
struct Match {
  Tensor tensor;
  std::string key;
};

/// Checks all that can go wrong in a load, and finds the keys that do not match.
std::vector<Match> match_keys(const char* op, ModuleState& module, const StateDict& state, bool is_strict,
                              nn::LoadReport& report) {
  // A tied tensor may come under any of its paths, as files that cannot share memory keep only one.
  std::map<const TensorState*, std::string> given_as;
  module.for_each_tensor([&](const std::string& path, const Tensor& tensor) {
    if (state.contains(path)) given_as.emplace(&state_of(tensor), path);
  });
  StateDict wanted, given;
  module.for_each_tensor([&](const std::string& path, const Tensor& tensor) {
    const bool is_missing = !given_as.contains(&state_of(tensor));
    if (is_missing) report.missing_keys.push_back(path);
    if (state.contains(path) || (is_missing && is_strict)) wanted.set(path, tensor);
  });
  for (const auto& [key, tensor] : state) {
    if (!wanted.contains(key)) report.unexpected_keys.push_back(key);
    if (wanted.contains(key) || is_strict) given.set(key, tensor);
  }
  require_same_keys(op, wanted, given);

  std::vector<Match> matches;
  for (const auto& [path, tensor] : wanted) {
    const Tensor& source = state.at(path);
    if (const std::string& first = given_as.at(&state_of(tensor)); first != path) {
      const Tensor other = state.at(first).to(source.device());
      if (any(source != other && !(isnan(source) && isnan(other))).item() != 0) {
        fail(op, "\"", first, "\" and \"", path, "\" are one tied tensor, but their values differ: pass only one");
      }
      continue;
    }
    require_fits(op, path, source, tensor.dtype());
    matches.push_back({tensor, path});
  }
  return matches;
}

/// Makes `values` the numbers of a parameter, in their own dtype.
void take_over(const Tensor& parameter, const Tensor& values) {
  const Tensor own = has_one_owner(values) ? values.to(parameter.device()) : clone(values).to(parameter.device());
  TensorState& state = state_of(parameter);
  ++state.array.storage()->revision;
  state.array = array_of(own);
  state.array.storage()->is_weight = true;
  if (state.entry) state.entry->dtype = state.entry->grad_dtype = own.dtype();
}

}  // namespace

Tensor detail::new_parameter(const char* op, const Shape& shape) {
  const DType dtype = default_dtype();
  const auto bytes = static_cast<std::size_t>(checked_numel(op, shape) * size_of(dtype));
  if (!uninitialised || bytes == 0) return zeros(shape).requires_grad_();
  // The system gives `calloc` its pages only when they are touched, and these usually never are.
  const std::shared_ptr<void> memory(std::calloc(bytes, 1), std::free);
  if (!memory) fail(op, "cannot allocate ", bytes, " bytes for a parameter of ", shape);
  const Array all(std::make_shared<Storage>(memory.get(), bytes, Device::cpu(), memory), dtype);
  return wrap(all.reshaped(shape)).requires_grad_();
}

bool detail::awaits_values(const Tensor& tensor) {
  if (!uninitialised || !array_of(tensor).storage()->is_weight) return false;
  uninitialised->push_back(Access::state(tensor));
  return true;
}

void detail::build_from(StateDict& state, const std::function<nn::Module&()>& make) {
  const char* op = "from_state_dict";
  refuse_in_recording(op, "building a model", "build it before the call");
  std::vector<std::weak_ptr<TensorState>> left_out;
  const nn::Module& module = [&]() -> nn::Module& {
    const Scoped building(uninitialised, &left_out);
    return make();
  }();
  const Bookkeeping bookkeeping;
  std::set<const Storage*> registered;
  ModuleAccess::state(module).for_each_tensor(
      [&](const std::string&, const Tensor& tensor) { registered.insert(array_of(tensor).storage().get()); });
  for (const std::weak_ptr<TensorState>& each : left_out) {
    const std::shared_ptr<TensorState> parameter = each.lock();
    if (!parameter || registered.contains(parameter->array.storage().get())) continue;
    fail(op, "a parameter ", parameter->array, " is not registered in the model, so it would get no values: make it ",
         "before the call, or use load_state_dict");
  }
  nn::LoadReport report;
  for (const auto& [tensor, key] : match_keys(op, ModuleAccess::state(module), state, true, report)) {
    const Tensor& values = state.at(key);
    // A parameter stays where it is if a view would be left behind, or if it has a master.
    const bool is_plain = array_of(tensor).storage()->is_weight && array_of(tensor).storage().use_count() == 1 &&
                          !weight_state(tensor).has_remainder();
    const bool can_train = is_floating(values.dtype()) && size_of(values.dtype()) >= 2;
    (is_plain && can_train ? take_over : load_values)(tensor, values);
  }
}

void nn::Module::load_state_dict(const StateDict& state) { load_state_dict(state, {}); }

nn::LoadReport nn::Module::load_state_dict(const StateDict& state, const LoadOptions& options) {
  const Bookkeeping bookkeeping;
  LoadReport report;
  const std::vector<Match> matches = match_keys("load_state_dict", *state_, state, options.strict, report);
  std::set<const Storage*> targets;
  for (const Match& match : matches) targets.insert(array_of(match.tensor).storage().get());
  // A view of one of our own tensors is copied first, or it might be overwritten before it is read.
  std::vector<Tensor> sources;
  for (const Match& match : matches) {
    const Tensor& source = state.at(match.key);
    sources.push_back(targets.contains(array_of(source).storage().get()) ? clone(source) : source);
  }
  for (std::size_t i = 0; i < matches.size(); ++i) {
    load_values(matches[i].tensor, sources[i]);
    ++weight_state(matches[i].tensor).loads;
  }
  return report;
}

}  // namespace mantissa
