// What the hosts of the ranks do in a step. The weights stay equal to the bit, because they start so, and every update
// sees the same gradients, scales and random numbers.
//
// An evaluation has two meetings. At the first, before its first collective, the ranks agree on a plan. From then on
// each owes the others all the calls of that plan, even if it fails. At the second, they hear whether any has.
#pragma once

#include <set>

#include "exchange.h"

namespace mantissa::detail {

class DataParallel final : public Replicas {
 public:
  explicit DataParallel(std::shared_ptr<Ranks> ranks) : ranks_(std::move(ranks)) {}

  void take_step(const std::function<void()>& step) override;
  void evaluate(const PrecisionState& precision, const std::vector<optim::Optimizer*>& optimizers,
                const amp::StepOptions& options, const std::function<void()>& evaluation) override;
  void backward(const Share& share, const Tensor& loss, const Store& store) override;
  Tensor average(const Share& share, Gradients& gradients) override;
  void update(const std::function<void(const Confirm&)>& change) override;
  std::function<bool(Program&)> end_recording() override;

  bool is_of(const Ranks& ranks) const { return ranks_.get() == &ranks; }
  /// These are equal on all ranks now.
  void adopt(const std::vector<Tensor>& parameters, const std::vector<Tensor>& buffers);

 private:
  /// What a rank brings to the first meeting.
  struct Proposal {
    Plan needs = {};
    double usual_weight = 1, used = 1;
    std::optional<Plan> recorded = {};  // the plan that its program follows
    std::int64_t company = 0;           // see `Greeting`
  };
  enum class Phase : std::uint8_t {
    awaited,     ///< the others will wait for this rank at a meeting
    exchanging,  ///< or in the collectives of the plan
    free,
  };
  /// How far the current step has come.
  struct Progress {
    Phase phase = Phase::awaited;
    const PrecisionState* precision = nullptr;
    Replica replica = {};
    Signature signature = {};
    std::int64_t meetings_before = 0;
    Proposal proposal = {};
    std::optional<Plan> agreed = {};
    std::shared_ptr<Exchange> exchange = {};
    bool owes_weights = false;
    Tensor generator_before = {};  // while this rank draws from its own stretch
    std::optional<Device> borrows_generator = {};
  };

  void describe(const std::vector<optim::Optimizer*>& optimizers, const amp::StepOptions& options);
  void open(const Share& share, std::vector<int> turns);
  Plan with_present_needs(Plan needs) const;
  bool agree(Proposal& proposal, Program* program);
  void look_at_buffers(bool notes_writes);
  void enter(Phase phase);
  void close();
  void give_up(const char* why);
  void end_step();

  std::shared_ptr<Ranks> ranks_;
  std::set<std::shared_ptr<TensorState>> parameters_;
  std::vector<Tensor> buffers_;
  std::vector<std::uint64_t> versions_;  // of the buffers, at the last look
  std::vector<int> is_written_;          // since they were last equal
  Generators generators_{ranks_->rank};
  Tensor weights_;  // see `Replica`
  bool may_be_behind_ = false;
  Progress now_;
};

}  // namespace mantissa::detail
