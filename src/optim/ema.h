#pragma once

#include "optimizer.h"

namespace mantissa::optim {

/// An exponential moving average of optimizers' parameters, in at least f32. It starts from their present values.
///
///     optim::Ema ema(adam, 0.999);
///     precision.step(adam, loss);
///     ema.update();
///     {
///       const auto averaged = ema.swap_in();
///       evaluate(model);
///     }
class Ema {
 public:
  explicit Ema(const Optimizer& optimizer, double decay = 0.999) : Ema(Several{std::cref(optimizer)}, decay) {}
  /// For a model that several optimizers share: `Ema({muon, adam})`.
  using Several = std::vector<std::reference_wrapper<const Optimizer>>;
  explicit Ema(const Several& optimizers, double decay = 0.999);

  /// average = decay average + (1 - decay) weight, if its optimizer has applied a step since the last call. It reads
  /// the master of a 16-bit weight, and never waits for the device.
  void update();

  /// While it lasts, the parameters and their masters hold the averages, and the optimizers refuse to step. Then they
  /// get their own values back.
  class Swap {
   public:
    ~Swap();
    Swap(const Swap&) = delete;
    Swap& operator=(const Swap&) = delete;

   private:
    friend class Ema;
    explicit Swap(const Ema& ema);
    void restore() const;

    std::vector<std::pair<Tensor, Tensor>> own_values_;  // each tensor that it overwrites, and a copy
    std::vector<std::shared_ptr<detail::AveragedState>> optimizers_;
  };
  [[nodiscard]] Swap swap_in() const { return Swap(*this); }

  /// Copies of the averages, as "average.0", and of each optimizer's step count at the last update.
  StateDict state_dict() const;
  /// Restores them all, or on an error none.
  void load_state_dict(const StateDict& state);

 private:
  /// One optimizer's part.
  struct Followed {
    std::shared_ptr<detail::AveragedState> shared;
    Tensor steps, steps_seen;
    std::vector<Tensor> parameters, averages;
  };
  void require_ready(const char* op) const;
  StateDict tensors() const;

  double decay_;
  std::vector<Followed> followed_;
};

}  // namespace mantissa::optim
