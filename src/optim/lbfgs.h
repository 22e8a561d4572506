#pragma once

#include "optimizer.h"

namespace mantissa::optim {

/// How LBFGS chooses the length of each move.
enum class LineSearch : std::uint8_t {
  strong_wolfe,  ///< one that lowers the loss enough, and flattens its slope enough
  none,          ///< the learning rate, shortened only if the loss there is not finite
};

/// Options of `LBFGS`. The budgets are for one call of `step`.
struct LBFGSOptions {
  double lr = 1;  ///< the length of the first trial
  std::int64_t max_iter = 20;
  std::optional<std::int64_t> max_eval = {};  ///< checked between iterations; 1.25 max_iter unless given
  double tolerance_grad = 1e-7;               ///< converged when no gradient value is larger
  double tolerance_change = 1e-9;             ///< converged when neither the loss nor any parameter changes by more
  std::int64_t history_size = 100;
  LineSearch line_search = LineSearch::strong_wolfe;
};

/// Why LBFGS stopped.
enum class StopReason : std::uint8_t {
  not_run,             ///< there has been no step, or the last was skipped
  converged,           ///< it met a tolerance
  budget_spent,        ///< it reached `max_iter` or `max_eval`; another step will go on from here
  line_search_failed,  ///< the loss does not fall where its gradient says that it must
  precision_floor,     ///< what is left to gain is lost in rounding; a higher precision may go further
};

/// Such as "budget spent".
std::string to_string(StopReason reason);
std::ostream& operator<<(std::ostream& out, StopReason reason);

/// What the last step of LBFGS did.
struct LBFGSResult {
  StopReason reason = StopReason::not_run;
  double loss = 0;  ///< at the parameters that it left
  std::int64_t iterations = 0;
  std::int64_t evaluations = 0;
};

/// Limited-memory BFGS (Nocedal, 1980), for losses that are smooth and have no noise. It takes one group of parameters,
/// and carries its history, in at least f32, from one step to the next.
class LBFGS : public ClosureOptimizer {
 public:
  explicit LBFGS(const std::vector<Tensor>& parameters, const LBFGSOptions& options = {});
  const LBFGSResult& result() const { return result_; }

 private:
  void update(Objective& objective) final;
  void begin_step() final { result_ = {}; }
  void check_group(const GroupOptions& options) const final;
  void check_state(std::size_t parameter, const State& state) const final;

  LBFGSOptions options_;
  LBFGSResult result_;
};

}  // namespace mantissa::optim
