// Steps that take a closure. An optimizer that evaluates the loss itself moves the parameters as it goes, so its
// step is a Transaction.
#include <algorithm>
#include <cmath>
#include <limits>

#include "../autograd/observer.h"
#include "../autograd/ops/ops.h"
#include "gradients.h"
#include "transaction.h"

namespace mantissa::optim {

using namespace detail;

namespace {

/// Unwinds `update` from a point that is not finite. It is no Error, so that the user's handlers let it pass.
struct Abandon {};

std::uint64_t total_version(const std::vector<Tensor>& tensors) {
  std::uint64_t total = 0;
  for (const Tensor& tensor : tensors) {
    total += array_of(tensor).storage()->version;
    total += tensor.grad().defined() ? 1 + array_of(tensor.grad()).storage()->version : 0;
  }
  return total;
}

}  // namespace

Tensor Optimizer::step(const std::function<Tensor()>& closure) {
  if (!closure) fail(name_, "got an empty closure");
  ThreadState caller = thread_state();
  caller.grad_enabled = true;
  Tensor first;
  auto evaluate = [&] {
    const Scoped modes(thread_state(), caller);
    zero_grad();
    Tensor loss = closure();
    if (!loss.defined()) fail(name_, "the closure returned no loss");
    if (std::ranges::none_of(parameters_, [](const Tensor& p) { return p.grad().defined(); })) loss.backward();
    if (!first.defined()) first = loss.detach();
    return loss;
  };

  auto* evaluating = dynamic_cast<ClosureOptimizer*>(this);
  if (!evaluating) {
    evaluate();
    step();
    return first;
  }
  const bool applied = evaluating->step_with([&] {
    const Tensor loss = evaluate();
    const Tensor norm = rescale_gradients(name_.c_str(), parameters_);
    if (!norm.defined()) fail(name_, "the loss depends on none of its parameters");
    Evaluation result{.loss = loss.item(), .loss_epsilon = finfo(loss.dtype()).eps};
    result.finite = std::isfinite(result.loss) && std::isfinite(norm.item());
    for (const Tensor& p : parameters_) result.compute_epsilon = std::max(result.compute_epsilon, finfo(p.dtype()).eps);
    return result;
  });
  if (caller.observer && first.defined()) caller.observer->stepped(first.item(), applied, false);
  return first;
}

double Objective::trial() {
  last_ = evaluate_();
  return last_.finite && !last_.saturated ? last_.loss : std::numeric_limits<double>::infinity();
}

double Objective::operator()() {
  trial();
  if (!last_.finite) throw Abandon{};
  return last_.loss;
}

void ClosureOptimizer::update() {
  fail(name_, "evaluates the loss itself, so it needs a closure: call step(closure), or amp::Precision::step");
}

bool ClosureOptimizer::step_with(const std::function<Evaluation()>& evaluate) {
  const Bookkeeping bookkeeping;
  begin_step();
  prepare();
  std::optional<Evaluation> first = evaluate();
  if (!first->finite) return false;

  Transaction transaction(*this);
  transaction.widen();
  Objective objective([&, untouched = total_version(parameters_)] {
    const std::optional<Evaluation> known = std::exchange(first, {});
    if (known && total_version(parameters_) == untouched) return *known;
    transaction.narrow();
    const Evaluation result = evaluate();
    transaction.widen();
    return result;
  });
  try {
    update(objective);
  } catch (const Abandon&) {
    return false;
  }
  transaction.narrow();
  if (std::ranges::any_of(parameters_, [](const Tensor& p) { return all(isfinite(p)).item() == 0; })) return false;
  transaction.commit();
  count_step({});
  return true;
}

}  // namespace mantissa::optim
