// The collective calls of one evaluation, as its plan has them: the gradients in buckets, the statistics, one table of
// figures, and after a sharded update the weights. All of it is kernel calls, so a compiled step records it.
#pragma once

#include "../amp/precision_state.h"
#include "generators.h"
#include "plan.h"

namespace mantissa::detail {

/// What an evaluation is of.
struct Replica {
  std::vector<Tensor> parameters = {};
  std::vector<const Sharding*> shardings = {};  ///< of each parameter, or null
  std::vector<Tensor> step_counts = {};
  std::vector<Tensor> buffers = {};
  Fp8State* fp8 = nullptr;
  bool is_whole = false;  ///< no code of the user's runs between the exchange and the end of the step
  // How much this rank counts, and all together, as f64 on the device. The largest weight is 1, so that ranks with
  // equal weights can sum their gradients as they are.
  Tensor weight = {}, total_weight = {};
  double known_weight = 1;  ///< the first on the host, which a recording cannot use

  Device device() const { return parameters.front().device(); }
};

/// Whether a plan leaves each rank only its own part of the gradients.
inline bool scatters(const Plan& plan) { return plan.flags[Plan::needs_whole_gradients] == 0; }

class Exchange {
 public:
  Exchange(Ranks& ranks, const Replica& replica, Plan plan);

  /// Weighs a parameter's gradient, which is complete, and starts every bucket that has waited only for that.
  void take(std::size_t parameter, const Share& share);
  /// Does all the rest up to the update. See `Replicas::average`.
  Tensor average(const Share& share, Gradients& gradients, Generators& generators);
  void gather_weights();

  /// For a rank that has failed halfway: makes the calls that the others still expect, but for the weights, and with a
  /// loss of NaN, so that they skip the step.
  void make_up_for_failure();

 private:
  /// The first columns of the table of figures. The step counts follow, and then the amaxes.
  enum Figure : std::uint8_t { loss, has_failed, saturated, norm, step_counts };
  struct Bucket {
    std::vector<std::size_t> parameters;
    std::int64_t unit;
  };

  std::int64_t unit_of(std::size_t parameter) const;
  Tensor weighed(const Tensor& value, const Tensor& factor, const Tensor& like, DType dtype) const;
  std::vector<std::pair<Tensor, bool>> averaged_buffers() const;
  std::vector<Tensor> new_tables() const;
  void write_figures(const Tensor& row, const Share& share, const Gradients& gradients, const Tensor& unscale) const;
  void read_figures(const Tensor& table, Gradients& gradients) const;
  template <class Visit>
  void for_each_amax(const Tensor& figures, const Visit& visit) const;

  void start_bucket(const Bucket& bucket, const std::vector<Tensor>& gradients);
  void start(CollectiveOp op, const std::vector<Tensor>& tensors, std::int64_t unit = 1);
  void finish();

  Ranks& ranks_;
  const Replica& replica_;
  Plan plan_;
  std::vector<Bucket> buckets_;
  std::size_t next_bucket_ = 0;
  std::vector<bool> is_taken_;
  std::vector<Array> running_;  // the operands of the collectives that have yet to end
  std::int64_t calls_ = 0, calls_to_skip_ = 0;
};

}  // namespace mantissa::detail
