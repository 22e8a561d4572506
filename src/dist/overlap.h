// A backward pass that tells of each parameter's gradient as soon as it is complete, and not at its end.
#pragma once

#include "../amp/step/replicas.h"

namespace mantissa::detail {

struct Overlap {
  /// Is called once, when no more code of the user's will run in the pass, since that might want to meet the other
  /// ranks. It gets the `turns` of a plan.
  std::function<void(std::vector<int> turns)> open;
  /// From then on, for each parameter whose gradient is stored, or that will get none.
  std::function<void(std::size_t parameter)> complete;
  /// Whether a block that is recomputed counts as such code, besides a `Function`.
  bool blocks_may_meet;

  void backward(const Tensor& loss, const std::vector<Tensor>& parameters, const Replicas::Store& store) const;
};

}  // namespace mantissa::detail
