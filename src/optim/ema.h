#pragma once

#include "optimizer.h"

namespace mantissa::optim {

/// An exponential moving average of an optimizer's parameters, in at least f32. It starts from their present values.
///
///     optim::Ema ema(adam, 0.999);
///     precision.step(adam, loss);
///     ema.update();
///     const auto averaged = ema.swap_in();  // until the end of the scope, the model has the averages
class Ema {
 public:
  explicit Ema(const Optimizer& optimizer, double decay = 0.999);

  /// average = decay average + (1 - decay) weight, if the optimizer has applied a step since the last call. It reads
  /// the master of a 16-bit weight, and never waits for the device.
  void update();

  /// While it lasts, the parameters hold the averages, rounded to their dtypes. Then they get their own values back.
  class Swap {
   public:
    ~Swap();
    Swap(const Swap&) = delete;
    Swap& operator=(const Swap&) = delete;

   private:
    friend class Ema;
    explicit Swap(const Ema& ema);
    std::vector<Tensor> parameters_, own_values_;
    std::shared_ptr<bool> is_swapped_;
  };
  [[nodiscard]] Swap swap_in() const { return Swap(*this); }

  /// Copies of the averages, as "average.0", and the optimizer's step count at the last update.
  StateDict state_dict() const;
  /// Restores them all, or on an error none.
  void load_state_dict(const StateDict& state);

 private:
  StateDict tensors() const;

  double decay_;
  std::vector<Tensor> parameters_, averages_;
  Tensor steps_, steps_seen_;
  std::shared_ptr<bool> is_swapped_ = std::make_shared<bool>(false);
};

}  // namespace mantissa::optim
