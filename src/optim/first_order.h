#pragma once

#include "optimizer.h"

namespace mantissa::optim {

/// How Adam keeps its two moments. The narrow ones are rounded at random, so that a slow decay does not stall. Weights
/// in f64 always have moments in f64.
enum class Moments : std::uint8_t {
  f32,     ///< 8 bytes for each weight
  bf16,    ///< 4 bytes
  block8,  ///< 2.03 bytes: one for each moment, and two f32 scales for each 256 weights
};

}  // namespace mantissa::optim

namespace mantissa::detail {

struct FusedUpdate;
struct FusedRule;

/// The base of SGD, Adam and AdamW, whose update is one pass over memory and never waits for the device.
class FusedOptimizer : public optim::Optimizer {
 public:
  /// Appends each group's update, to be run later.
  void plan(const Tensor& schedule, const Tensor& apply, const GradientFactors& factors,
            std::vector<FusedUpdate>& updates);

 protected:
  using Optimizer::Optimizer;

  /// The rule for a group with these settings, which it checks.
  virtual FusedRule rule(const optim::GroupOptions& group) const = 0;

 private:
  friend struct OptimizerAccess;
  void update() final {}  // `plan` takes its place
  void check_group(const optim::GroupOptions& options) const final;
  void check_state(std::size_t parameter, const ParameterState& state) const final;
};

}  // namespace mantissa::detail

namespace mantissa::optim {

/// Options of `SGD`.
struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double weight_decay = 0;  ///< adds this times the weight to the gradient
  bool nesterov = false;
};

/// Gradient descent, with momentum: v = momentum v + g, and w -= lr v.
class SGD : public detail::FusedOptimizer {
 public:
  explicit SGD(const std::vector<Tensor>& parameters, const SGDOptions& options = {});

 private:
  detail::FusedRule rule(const GroupOptions& group) const final;
  SGDOptions options_;
};

/// Options of `Adam`.
struct AdamOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;  ///< adds this times the weight to the gradient
  Moments moments = Moments::f32;
};

/// Adam (Kingma and Ba, 2015). By default its moments are at least f32, whatever the weights are.
class Adam : public detail::FusedOptimizer {
 public:
  explicit Adam(const std::vector<Tensor>& parameters, const AdamOptions& options = {})
      : Adam(parameters, options, false) {}

 private:
  friend class AdamW;
  Adam(const std::vector<Tensor>& parameters, const AdamOptions& options, bool decoupled);
  detail::FusedRule rule(const GroupOptions& group) const final;
  AdamOptions options_;
  bool decoupled_;
};

/// Options of `AdamW`.
struct AdamWOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;  ///< each step shrinks the weight by lr times this
  Moments moments = Moments::f32;
};

/// Adam with decoupled weight decay (Loshchilov and Hutter, 2019).
class AdamW : public Adam {
 public:
  explicit AdamW(const std::vector<Tensor>& parameters, const AdamWOptions& options = {})
      : Adam(parameters, {options.lr, options.beta1, options.beta2, options.eps, options.weight_decay, options.moments},
             true) {}
};

}  // namespace mantissa::optim
