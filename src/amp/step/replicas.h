// How a step meets its copies in other processes. src/dist implements it.
#pragma once

#include "../../autograd/ops/statistics.h"
#include "../precision.h"

namespace mantissa::detail {

class Program;
struct PrecisionState;

/// This rank's part in one evaluation of the loss, as far as it is known once forward has run.
struct Share {
  PendingStatistics& statistics;
  bool has_loss;
  double weight;  ///< unless the user has set one
  double used;    ///< the part of that whose micro-batches had a loss
  Tensor scale;   ///< that the gradients are still to be divided by, if defined
  /// Whether other code than the update reads the gradients, so that a sharded optimizer needs them whole too.
  bool needs_whole_gradients;
};

class Replicas {
 public:
  using Store = std::function<void(const Keeper&, Tensor)>;
  using Confirm = std::function<void()>;
  virtual ~Replicas() = default;

  /// Encloses a whole step. If it throws on one rank, all throw.
  virtual void take_step(const std::function<void()>& step) = 0;
  /// Encloses each evaluation, which is to call `average`, or to replay a program that holds it.
  virtual void evaluate(const PrecisionState& precision, const std::vector<optim::Optimizer*>& optimizers,
                        const amp::StepOptions& options, const std::function<void()>& evaluation) = 0;

  /// An evaluation's last backward. The exchange of each gradient starts when it is complete.
  virtual void backward(const Share& share, const Tensor& loss, const Store& store) = 0;
  /// Replaces the figures, the gradients, the statistics and FP8's amaxes with those of the whole batch. The
  /// gradients are still to be multiplied by the factor that it returns, if that is defined.
  virtual Tensor average(const Share& share, Gradients& gradients) = 0;
  /// Encloses the update, after which sharded optimizers gather their weights. Just before it can no longer be undone,
  /// `change` calls its argument, if that is not empty, which throws if another rank cannot go on.
  virtual void update(const std::function<void(const Confirm&)>& change) = 0;

  /// Ends the recording of a step, and returns what is to run before each replay. If that says no, the step needs
  /// another program.
  virtual std::function<bool(Program&)> end_recording() = 0;
};

}  // namespace mantissa::detail
