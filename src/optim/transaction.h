// An update that is ordinary code, run so that it is all or nothing, and so that it need not know of precision.
#pragma once

#include "../autograd/tape.h"
#include "optimizer.h"

namespace mantissa::detail {

/// Unless it is committed, its end restores the optimizer's parameters and state.
class Transaction {
 public:
  explicit Transaction(optim::Optimizer& optimizer);
  ~Transaction();
  Transaction(const Transaction&) = delete;
  Transaction& operator=(const Transaction&) = delete;

  /// Makes each narrow parameter, and its gradient, appear as an f32 working copy.
  void widen();
  /// Rounds the working copies into the parameters, and shows those again, as a forward pass needs them.
  void narrow();
  void commit();

 private:
  struct Kept {
    Tensor parameter;
    Array original;             // a copy
    Array hidden;               // the working copy, or while that is shown, the weight itself
    std::uint64_t version = 0;  // of the weight, when it was hidden
  };
  void swap_in_hidden() noexcept;
  void show_weights();

  std::vector<Kept> kept_;
  optim::Optimizer& optimizer_;
  std::vector<ParameterState> original_state_;
  std::vector<std::pair<Array, Array>> registered_;  // each array, and a copy
  bool wide_ = false;
  bool committed_ = false;
};

}  // namespace mantissa::detail
