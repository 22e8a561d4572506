#include "masters.h"

#include "../autograd/ops.h"
#include "../tensor/kernels.h"
#include "../tensor/thread_state.h"
#include "gradients.h"

namespace mantissa::detail {

const Tensor& master_of(const Tensor& parameter) {
  Tensor& master = state_of(parameter).master;
  if (!master.defined()) master = parameter.detach().to(DType::f32);
  if (master.device() != parameter.device()) master = master.to(parameter.device());
  return master;
}

Tensor precise_value(const Tensor& parameter) {
  Tensor weight = parameter.detach();
  if (!needs_master(parameter) || !state_of(parameter).master.defined()) return weight;
  const Scoped modes(thread_state(), {.grad_enabled = false});
  const Tensor& master = master_of(parameter);
  return where(master.to(weight.dtype()) == weight, master, weight);
}

void MasterView::show() {
  widen_gradients(parameters_);
  for (const Tensor& parameter : parameters_) {
    if (!needs_master(parameter)) continue;
    TensorState& state = state_of(parameter);
    const Tensor& master = master_of(parameter);
    copy_into(array_of(master), array_of(precise_value(parameter)));
    hidden_.emplace_back(&state, state.array);
    state.array = array_of(master);
  }
}

void MasterView::hide() {
  for (const auto& [state, weight] : hidden_) copy_into(weight, state->array);
  put_back();
}

void MasterView::put_back() noexcept {
  for (auto& [state, weight] : hidden_) state->array = std::move(weight);
  hidden_.clear();
}

}  // namespace mantissa::detail
