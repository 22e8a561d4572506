// The random numbers of the ranks. During an evaluation each draws from a stretch of the generator that is its own, so
// that dropout differs among them. Afterwards, ranks with one seed go on from one place, however much each has drawn.
// All of this is ops on the generator's state, {seed, counter}, so on a GPU the host need not wait for it.
#pragma once

#include <map>

#include "../autograd/tensor.h"

namespace mantissa::detail {

class Generators {
 public:
  explicit Generators(int rank) : rank_(rank) {}

  /// Moves to this rank's stretch, and returns the state before.
  Tensor separate() const;
  /// The state as it would be without that move.
  Tensor own_state(Device device) const;
  /// Goes on from the own states of all ranks, [ranks, 2]. An update may round at random, so a rank that has a seed of
  /// its own borrows that of rank 0, until it gives it back.
  void level(const Tensor& all);
  void give_back(Device device);

 private:
  std::int64_t offset() const { return std::int64_t{rank_} << 48; }

  int rank_;
  std::map<int, Tensor> put_aside_;  // on each device: the own state, and whether another is borrowed
};

}  // namespace mantissa::detail
