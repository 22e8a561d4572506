#include "transaction.h"

#include "../autograd/ops/ops.h"
#include "../tensor/kernels.h"
#include "gradients.h"
#include "narrow_weights.h"

namespace mantissa::detail {

Transaction::Transaction(optim::Optimizer& optimizer) : optimizer_(optimizer), original_state_(optimizer.state_) {
  const std::vector<Tensor>& parameters = optimizer.parameters_;
  for (const auto& [name, tensor] : optimizer.registered_)
    registered_.emplace_back(array_of(tensor), clone(array_of(tensor)));
  for (ParameterState& tensors : original_state_) {
    for (auto& [name, tensor] : tensors) tensor = mantissa::clone(tensor);
  }
  kept_.reserve(parameters.size());
  for (const Tensor& parameter : parameters) {
    const Array working = is_narrow(parameter) ? convert(array_of(precise_value(parameter)), DType::f32) : Array();
    kept_.push_back({parameter, clone(array_of(parameter)), working});
  }
}

Transaction::~Transaction() {
  if (committed_) return;
  if (wide_) swap_in_hidden();
  optimizer_.state_.swap(original_state_);
  try {
    for (const auto& [array, original] : registered_) copy_into(array, original);
    for (const Kept& kept : kept_) copy_into(array_of(kept.parameter), kept.original);
  } catch (const std::exception&) {
    return;  // a copy fails only on a device that is lost, and the error on its way out says so
  }
}

void Transaction::swap_in_hidden() noexcept {
  for (Kept& kept : kept_) {
    if (kept.hidden.defined()) std::swap(Access::state(kept.parameter)->array, kept.hidden);
  }
  wide_ = !wide_;
}

void Transaction::widen() {
  for (const Kept& kept : kept_) widen_gradients({kept.parameter});
  if (wide_) return;
  swap_in_hidden();
  for (Kept& kept : kept_) kept.version = kept.hidden.defined() ? kept.hidden.storage()->version : 0;
}

void Transaction::show_weights() {
  for (const Kept& kept : kept_) {
    if (!kept.hidden.defined() || kept.hidden.storage()->version == kept.version) continue;
    fail("Optimizer", "update wrote to the ", kept.hidden, " parameter through a view that was made outside update, ",
         "which bypasses its master: take views from parameters() inside update");
  }
  swap_in_hidden();
}

void Transaction::narrow() {
  if (!wide_) return;
  show_weights();
  for (const Kept& kept : kept_) {
    if (kept.hidden.defined()) copy_into(array_of(kept.parameter), kept.hidden);
  }
}

void Transaction::commit() {
  for (const auto& [name, tensor] : optimizer_.registered_) {
    if (Access::state(tensor).use_count() > 1) continue;
    fail("Optimizer", "the handle to the registered state \"", name,
         "\" is gone, as after an `=`, so its values would ",
         "not be saved: keep the handle, and write it with copy_ or +=");
  }
  if (wide_) show_weights();
  for (const Kept& kept : kept_) {
    if (!kept.hidden.defined()) continue;
    const bool is_bare = !kept.parameter.requires_grad() && !keeps_remainder(kept.parameter);
    if (is_bare && all(wrap(kept.hidden) == wrap(kept.original)).item() != 0) {
      copy_into(array_of(kept.parameter), kept.original);  // a frozen weight that has not moved needs no master
    } else {
      assign_precisely(kept.parameter, wrap(kept.hidden));
    }
  }
  committed_ = true;
}

}  // namespace mantissa::detail
