// One training step. It is all or nothing: if the loss or a gradient is not finite, no weight or state changes.
#pragma once

#include "../../autograd/ops/statistics.h"
#include "../../optim/gradients.h"
#include "../precision_state.h"

namespace mantissa::detail {

inline constexpr const char* step_op = "Precision::step";

class Step {
 public:
  using Differentiate = std::function<Gradients()>;

  /// Checks all that can be checked before the closure runs (prepare.cpp).
  Step(PrecisionState& precision, const amp::Optimizers& optimizers, const amp::StepOptions& options);

  /// The whole step, around `differentiate` or a compiled program that does the same.
  amp::StepReport run(const Differentiate& differentiate);
  /// Runs forward, scales the loss, runs backward, and measures the gradients (differentiate.cpp).
  Gradients differentiate(const Closure& closure);
  /// The rest of a step, after the user has called `Precision::backward` (by_hand.cpp).
  amp::StepReport run_by_hand();

 private:
  friend class StepProgram;  // which records these very functions

  amp::StepReport check_and_update(Gradients gradients);
  Verdict check(Gradients& gradients) const;
  void clip(const Gradients& gradients);
  void update_if(const Tensor& applies, const Replicas::Confirm& confirm);
  void commit(const Verdict& verdict);
  static amp::StepReport report(const Gradients& gradients, const Verdict& verdict);

  Tensor forward(const Closure& closure, std::int64_t index, std::vector<Tensor>& outputs);
  void backward(const Tensor& loss, bool is_last);
  Tensor unscaled_norm();
  Gradients start_gradients() const;
  void check_loss(const Tensor& loss, bool is_first) const;
  bool is_ours(const Keeper& tensor) const;
  double total_weight() const;

  Gradients evaluate(const Differentiate& differentiate);  // these three are in ranks.cpp
  Share share(bool has_loss, const LossScale* scale);
  Gradients average_over_ranks(Gradients gradients, const LossScale* scale);
  amp::StepReport run_with_retries(optim::ClosureOptimizer& optimizer,
                                   const Differentiate& differentiate);  // retries.cpp
  LossScale* prepare();

  Bookkeeping bookkeeping_;  // only the closure is put on the tape, cast and observed
  Observer* observer_ = bookkeeping_.previous().observer;
  PrecisionState& precision_;
  const std::vector<optim::Optimizer*>& optimizers_;
  const amp::StepOptions& options_;
  std::vector<Tensor> parameters_;          // of all the optimizers
  std::vector<const TensorState*> sorted_;  // the same, by address
  bool update_unscales_ = false;  // SGD and Adam unscale and clip, unless other code reads the gradients first
  LossScale* scale_;              // null in a mode that has none
  Fp8Step fp8_{precision_.fp8};

  // What `differentiate` leaves for the rest of the step.
  GradientFactors factors_;       // that the update still has to multiply the gradients by
  PendingStatistics statistics_;  // the new running statistics of batch norms
  DType loss_dtype_ = DType::f32;
  double used_weight_ = 1;  // the share of the micro-batches, by weight, that had a loss
  std::function<void(const Keeper&, Tensor)> store_other_ = store_gradient;  // for tensors outside the optimizers
};

/// A gradient divided by the loss scale, if there is one.
Tensor unscaled(Tensor gradient, const LossScale* scale);

/// Whether a step with these is nothing but kernels from its closure on, with no other code of the user's.
bool is_all_kernels(const std::vector<optim::Optimizer*>& optimizers, const amp::StepOptions& options);

/// Takes a step, together with any other ranks, and announces it.
amp::StepReport on_all_ranks(const PrecisionState& precision, const std::function<amp::StepReport()>& step);

/// Tells this thread's `Watch`, if it has one, that a step has ended.
amp::StepReport announce_step(amp::StepReport report);

}  // namespace mantissa::detail
