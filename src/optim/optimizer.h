#pragma once

#include <optional>
#include <span>

#include "../autograd/state_dict.h"
#include "schedule.h"

namespace mantissa::detail {
struct GradientFactors;
struct OptimizerAccess;
class FusedOptimizer;
class Owners;
class Sharding;
class Transaction;

/// An optimizer's tensors for one parameter, by name.
using ParameterState = std::map<std::string, Tensor, std::less<>>;

/// What an optimizer shares with its averages, which may outlive it.
struct AveragedState {
  std::size_t parameters = 0;
  bool is_swapped = false;  ///< the parameters hold the averages
};

/// The outcome of one forward and backward pass.
struct Evaluation {
  double loss = 0;
  bool finite = false;         ///< the loss and all gradients
  double loss_epsilon = 0;     ///< of the loss's own dtype
  double compute_epsilon = 0;  ///< of the narrowest arithmetic behind it
  bool saturated = false;      ///< FP8 held some value at its limit, so this is not the function that it should be
};
}  // namespace mantissa::detail

namespace mantissa::optim {

/// The settings in which a group of parameters differs from the optimizer's own.
struct GroupOptions {
  std::optional<double> lr = {};
  std::optional<double> momentum = {};
  std::optional<double> beta1 = {};
  std::optional<double> beta2 = {};
  std::optional<double> eps = {};
  std::optional<double> weight_decay = {};
};

/// The base of all optimizers. For one of your own, override `update`:
///
///     struct SignDescent : optim::Optimizer {
///       SignDescent(std::vector<Tensor> weights, double lr) : Optimizer(std::move(weights), lr) {}
///       void update() override {
///         for (const Tensor& w : parameters())
///           if (w.grad().defined()) w -= current_lr(group_of(w)) * sign(w.grad());
///       }
///     };
class Optimizer {
 public:
  virtual ~Optimizer() = default;
  Optimizer(Optimizer&&) = default;
  Optimizer& operator=(Optimizer&&) = default;

  /// Drops every parameter's gradient.
  void zero_grad();
  /// Updates the parameters that have a gradient.
  void step();
  /// Clears the gradients, runs `closure`, updates, and returns the first loss. The closure may call `backward` itself;
  /// if it leaves no gradients, `step` does.
  Tensor step(const std::function<Tensor()>& closure);
  /// How many steps have been applied.
  std::int64_t step_count() const;

  /// The parameters of all groups, in order.
  const std::vector<Tensor>& parameters() const { return parameters_; }
  /// Adds parameters with settings of their own, and returns the group's index. The constructor's group is 0.
  std::size_t add_group(const std::vector<Tensor>& parameters, const GroupOptions& options = {});
  std::size_t group_count() const { return groups_.size(); }

  /// A group's learning rate, before the schedule.
  double lr(std::size_t group = 0) const;
  /// Sets the learning rate of one group, or of all.
  void set_lr(double lr, std::optional<std::size_t> group = {});
  /// Sets the factor on all groups' learning rates.
  void set_schedule(Schedule schedule);
  /// The learning rate that the next update will use.
  double current_lr(std::size_t group = 0) const;

  /// Copies of the step count, the learning rates, master weights, and each parameter's state, as "state.0.exp_avg".
  /// Registered state is as "registered.count". One more key, such as "kind.Adam", says whose they are. If the
  /// optimizer is sharded, all ranks must call this together, and each gets the whole.
  StateDict state_dict() const;
  /// Restores them all, or on an error none. It refuses the state of another kind of optimizer.
  void load_state_dict(const StateDict& state);

 protected:
  /// `name` stands in errors, and is the kind in saved state. If you give none, the kind is the name of your class.
  Optimizer(const std::vector<Tensor>& parameters, double lr, std::string name = "Optimizer");

  /// Changes the parameters. It runs under NoGrad and outside autocast, and only for a step that applies. While it
  /// runs, 16-bit parameters and their gradients appear in f32, so it need not know of precision. If it throws, the
  /// parameters and their `state` are restored.
  virtual void update() = 0;

  /// A tensor that is kept and saved for `parameter`: of its shape, at least f32, and zero at first.
  Tensor state(const Tensor& parameter, const std::string& name);
  /// The same with a shape and a dtype of your own, such as a value for each row, or an integer count.
  Tensor state(const Tensor& parameter, const std::string& name, const Shape& shape, DType dtype);
  /// Keeps and saves a copy of `initial` for the optimizer as a whole, and returns it. Hold on to that handle from the
  /// constructor on, and write it in place: `Tensor count = register_state("count", zeros({}, DType::i64));`.
  Tensor register_state(const std::string& name, const Tensor& initial);
  /// The group that a parameter is in.
  std::size_t group_of(const Tensor& parameter) const;
  /// What `add_group` was given for a group.
  const GroupOptions& group_options(std::size_t group) const;

 private:
  friend struct detail::OptimizerAccess;
  friend class ClosureOptimizer;
  friend class Ema;
  friend class detail::FusedOptimizer;
  friend class detail::Transaction;
  friend class LBFGS;

  struct Group {
    std::size_t first, last;  // its parameters
    GroupOptions options;
    Tensor learning_rate;  // options.lr, on the device
  };
  using State = detail::ParameterState;

  /// Fails on settings or state that this optimizer cannot use.
  virtual void check_group(const GroupOptions& /*options*/) const {}
  virtual void check_state(std::size_t parameter, const State& state) const;

  /// Moves the step count and the learning rates to the parameters' device, and returns the schedule's factor, checked.
  Tensor prepare();
  void count_step(const Tensor& apply);
  std::size_t index_of(const Tensor& parameter) const;
  const Group& group(std::size_t index) const;
  Tensor schedule_factor() const;
  const Tensor& slot(std::size_t parameter, std::string_view name, bool scalar = false);

  std::string name_;
  std::vector<Tensor> parameters_;
  std::map<const void*, std::size_t> indices_;
  std::vector<Group> groups_;
  std::vector<State> state_;
  State registered_;
  Schedule schedule_;
  Tensor steps_;
  std::shared_ptr<detail::AveragedState> averaged_ = std::make_shared<detail::AveragedState>();
  std::shared_ptr<const detail::Sharding> sharding_;  // if `state_` is only this rank's part
  std::uint64_t revision_ = 0;  // counts new groups and schedules, which outdate a recorded program
};

/// The loss as a function of the parameters. Each call replaces their gradients. Under `amp::Precision`, losses and
/// gradients are unscaled, and every call sees the same random numbers.
class Objective {
 public:
  /// The loss at the current parameters. If it or a gradient is not finite, the whole step is undone and skipped.
  double operator()();
  /// The same, but such a point just gives infinity, so that a line search can back away from it. So does one at which
  /// FP8 saturates.
  double trial();

 private:
  friend class ClosureOptimizer;
  friend class LBFGS;
  explicit Objective(std::function<detail::Evaluation()> evaluate) : evaluate_(std::move(evaluate)) {}

  std::function<detail::Evaluation()> evaluate_;
  detail::Evaluation last_;
};

/// The base of optimizers that evaluate the loss themselves, any number of times in a step.
class ClosureOptimizer : public Optimizer {
 protected:
  using Optimizer::Optimizer;

  /// As `Optimizer::update`. If it throws, or leaves a parameter that is not finite, the parameters and their `state`
  /// are restored.
  virtual void update(Objective& objective) = 0;

 private:
  friend class Optimizer;
  friend struct detail::OptimizerAccess;
  void update() final;
  /// Is told of each step before its first evaluation.
  virtual void begin_step() {}
  /// Takes one step, and says whether it applied.
  bool step_with(const std::function<detail::Evaluation()>& evaluate);
};

}  // namespace mantissa::optim

namespace mantissa::detail {

/// How amp drives an optimizer.
struct OptimizerAccess {
  /// Steps all of them or none: none if `apply` is defined and false, or if one throws. Only fused optimizers
  /// take factors. `confirm` runs at the last moment at which an exception leaves them as they were.
  static void step_if(std::span<optim::Optimizer* const> optimizers, Tensor apply, const GradientFactors& factors,
                      const std::function<void()>& confirm = {});
  static bool step_with(optim::ClosureOptimizer& optimizer, const std::function<Evaluation()>& evaluate) {
    return optimizer.step_with(evaluate);
  }
  static std::uint64_t revision(const optim::Optimizer& optimizer) {
    return optimizer.revision_ + (optimizer.averaged_->is_swapped ? std::uint64_t{1} << 32 : 0);
  }
  static bool has_own_schedule(const optim::Optimizer* optimizer) { return is_users_own(optimizer->schedule_); }
  static bool is_sharded(const optim::Optimizer* optimizer) { return optimizer->sharding_ != nullptr; }
  static const std::string& name(const optim::Optimizer& optimizer) { return optimizer.name_; }
  static const Tensor& steps(const optim::Optimizer& optimizer) { return optimizer.steps_; }
  static const Sharding* sharding(const optim::Optimizer& optimizer) { return optimizer.sharding_.get(); }
  /// Divides its state among the owners. With none, this only checks that it could.
  static void shard(optim::Optimizer& optimizer, const std::shared_ptr<Owners>& owners);
};

}  // namespace mantissa::detail
