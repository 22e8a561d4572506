// Differentiable functions that users define.
#include <algorithm>

#include "../policy/op_scope.h"
#include "ops.h"

namespace mantissa {

using namespace detail;

void FunctionContext::save(const std::vector<Tensor>& tensors) {
  saved_.insert(saved_.end(), tensors.begin(), tensors.end());
}

const Tensor& FunctionContext::saved(std::size_t index) const {
  if (index >= saved_.size()) fail("saved", "asked for tensor ", index, ", but forward saved ", saved_.size());
  return saved_[index];
}

bool FunctionContext::needs_grad(std::size_t input) const {
  if (input >= needs_.size()) fail("needs_grad", "asked about input ", input, ", but there are ", needs_.size());
  return needs_[input];
}

Tensor Function::operator()(std::vector<Tensor> inputs) const {
  if (!forward || !backward) fail(name, "a Function needs both a forward and a backward");
  std::vector<Tensor*> present(inputs.size());
  std::ranges::transform(inputs, present.begin(), [](Tensor& input) { return input.defined() ? &input : nullptr; });
  std::optional<OpScope> scope;
  if (autocast) scope.emplace(OpInfo{name.c_str(), *autocast}, present, Inputs::any);

  FunctionContext context;
  for (const Tensor* input : present) context.needs_.push_back(is_grad_enabled() && input && input->requires_grad());
  const Tensor returned = [&] {
    const NoGrad no_grad;
    return forward(context, inputs);
  }();
  if (!returned.defined()) fail(name, "forward returned an undefined tensor");

  Tensor y = returned.detach();  // forward may have returned one of its inputs
  Entry* entry = put_on_tape(y, name.c_str(), std::vector<const Tensor*>(present.begin(), present.end()));
  if (!entry) return y;
  entry->is_users = true;
  for (const Tensor& tensor : context.saved_) {
    const bool is_result = Access::state(tensor) == Access::state(returned) && !returned.requires_grad();
    entry->save(is_result ? y : tensor);
  }

  const auto self = std::make_shared<const Function>(Function{.name = name, .backward = backward});
  entry->name = self->name.c_str();
  entry->backward = [self, inputs = inputs.size(), saved = context.saved_.size(), dtype = thread_state().default_dtype,
                     policy = current_policy()](Backward& b) {
    FunctionContext again;
    for (std::size_t i = 0; i < saved; ++i) again.saved_.push_back(b.saved(i));
    for (std::size_t i = 0; i < inputs; ++i) again.needs_.push_back(b.needs(i));
    std::vector<Tensor> grads = [&] {
      const Scoped modes(
          thread_state(),
          {.grad_enabled = is_grad_enabled(), .default_dtype = dtype, .policy = policy.get(), .notes_variables = true});
      // Other inputs may share this gradient, and the user's code is free to write to what it is given.
      return self->backward(again, has_one_owner(b.grad()) ? b.grad() : clone(b.grad()));
    }();
    if (grads.size() != inputs)
      fail(self->name, "backward returned ", grads.size(), " gradients for ", inputs, " inputs");
    for (std::size_t i = 0; i < inputs; ++i) {
      if (!b.needs(i) || !grads[i].defined()) continue;
      if (!broadcasts_to(b.shape(i), grads[i].shape())) {
        fail(self->name, "backward returned ", array_of(grads[i]), " for input ", i, ", whose shape is ", b.shape(i));
      }
      if (!is_grad_enabled() && grads[i].requires_grad()) grads[i] = grads[i].detach();
      // The walk holds a gradient until its last use, and by then the user's code may have reused a buffer of its own.
      b.give(i, has_one_owner(grads[i]) ? std::move(grads[i]) : clone(grads[i]));
    }
  };
  return y;
}

}  // namespace mantissa
