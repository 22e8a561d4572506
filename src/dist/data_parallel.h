// What the ranks agree on in each step. Their weights stay equal to the bit, because they start so, and every update
// sees the same gradients, scales and random numbers.
#pragma once

#include "../amp/replicas.h"
#include "ranks.h"

namespace mantissa::detail {

class DataParallel final : public Replicas {
 public:
  explicit DataParallel(std::shared_ptr<Ranks> ranks) : ranks_(std::move(ranks)) {}
  void agree(Share& share, const std::function<void()>& evaluate) override;

  std::vector<Tensor> buffers;  // those that may be running statistics

 private:
  void average(Share& share, double part) const;

  std::shared_ptr<Ranks> ranks_;
};

/// The dtypes and shapes of some tensors, which must be the same on all ranks.
std::string layout_of(const std::vector<Tensor>& tensors);

}  // namespace mantissa::detail
