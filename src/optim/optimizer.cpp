// An optimizer's step. `Precision::step` and the plain `step()` both come here.
#include "optimizer.h"

#include "../autograd/observer.h"
#include "../autograd/ops/ops.h"
#include "../tensor/kernels.h"
#include "fused_update.h"
#include "gradients.h"
#include "transaction.h"

namespace mantissa {

using namespace detail;
using optim::Optimizer;

void OptimizerAccess::step_if(std::span<Optimizer* const> optimizers, Tensor apply, const GradientFactors& factors,
                              const std::function<void()>& confirm) {
  const Bookkeeping bookkeeping;
  std::vector<Tensor> schedules;
  for (Optimizer* optimizer : optimizers) schedules.push_back(optimizer->prepare());
  apply = both(apply, device_is_healthy(optimizers.front()->parameters_.front().device()));

  // Whatever may throw comes first, and can be undone. The fused updates then have nothing left that can fail.
  std::vector<std::unique_ptr<Transaction>> transactions;
  std::vector<FusedUpdate> updates;
  for (std::size_t i = 0; i < optimizers.size(); ++i) {
    Optimizer& optimizer = *optimizers[i];
    if (auto* fused = dynamic_cast<FusedOptimizer*>(&optimizer)) {  // SGD, Adam or AdamW
      fused->plan(schedules[i], apply, factors, updates);
    } else if (!apply.defined() || apply.item() != 0) {  // a user's optimizer is host code, so the host reads `apply`
      transactions.emplace_back(std::make_unique<Transaction>(optimizer))->widen();
      optimizer.update();
    }
  }
  if (confirm) confirm();
  for (const std::unique_ptr<Transaction>& transaction : transactions) transaction->commit();
  for (const FusedUpdate& update : updates) update.run();
  for (Optimizer* optimizer : optimizers) optimizer->count_step(apply);
}

/// Adding a boolean counts only the steps that apply, so a skip does not advance a schedule.
void Optimizer::count_step(const Tensor& apply) {
  if (apply.defined()) {
    steps_ += apply;
  } else {
    steps_ += 1;
  }
}

void Optimizer::zero_grad() {
  for (const Tensor& parameter : parameters_) parameter.zero_grad();
}

void Optimizer::step() {
  refuse_in_recording(name_.c_str(), "an optimizer's own step", "use Precision::compile");
  backend(parameters_.front().device()).poll();
  OptimizerAccess::step_if(std::array{this}, {}, {});
  if (Observer* observer = thread_state().observer) observer->stepped({}, true, false);
}

}  // namespace mantissa
