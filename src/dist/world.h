#pragma once

#include <span>
#include <type_traits>

#include "../amp/precision.h"

namespace mantissa::detail {
class Ranks;
}

namespace mantissa::dist {

/// The processes that mpirun started, for data-parallel training. Started in any other way, a program is the only rank,
/// and none of this does anything. All ranks must make the same calls in the same order, or all of them throw.
class World {
 public:
  /// Starts MPI, unless the host has. Then it is the one World of this process, and its end is the end of MPI.
  [[nodiscard]] World();
  /// The ranks of an `MPI_Comm`, in a host that starts and ends MPI itself. The World works on a copy of it.
  template <class Communicator>
  requires(std::is_pointer_v<Communicator> || std::is_same_v<Communicator, int>)
      [[nodiscard]] explicit World(Communicator communicator)
      : World(std::as_bytes(std::span(&communicator, 1))) {}
  /// Tells the others that this rank has left, so that none waits for it.
  ~World();
  World(const World&) = delete;
  World& operator=(const World&) = delete;

  /// From 0 to `size() - 1`.
  int rank() const;
  int size() const;

  /// Call this after `setup`. It gives every rank the weights, buffers, scales and random state of rank 0. From then on
  /// each step of `precision` averages the loss, gradients and running statistics of all ranks.
  void join(amp::Precision& precision, nn::Module& model);
  void join(amp::Precision& precision, const std::vector<Tensor>& parameters);

  /// Divides the moments and masters of SGD, Adam or AdamW among the ranks. Each then updates only its share of the
  /// weights, and gathers the rest. Its steps leave no gradients, and all ranks must save it together.
  void shard_optimizer(optim::Optimizer& optimizer) const;

  /// This rank's rows of a batch that all ranks have. The shares differ by at most one row, and may be empty.
  Tensor shard(const Tensor& batch) const;
  /// How much this rank's loss counts in the next steps, such as its number of items. Until it is set, that is 1, or
  /// the sum of the micro-batches' weights. With 0, its loss and gradients are ignored, even if they are NaN.
  void set_weight(double weight);

  /// Writes rank 0's values into the tensor on every rank.
  void broadcast(const Tensor& tensor) const;
  /// The sum of a floating tensor over the ranks, in at least f32, with no history.
  Tensor sum(const Tensor& tensor) const;

 private:
  explicit World(std::span<const std::byte> communicator);

  std::shared_ptr<detail::Ranks> ranks_;
};

}  // namespace mantissa::dist
