#pragma once

#include <optional>

#include "../autograd/state_dict.h"

namespace mantissa::io {

/// Options of `Batches`.
struct BatchesOptions {
  bool drop_last = false;                  ///< leaves out an epoch's last batch if it is short
  std::optional<std::uint64_t> seed = {};  ///< by default drawn from this thread's generator
  Device device = {};                      ///< of the indices
};

/// The indices of `count` items in batches, in a new random order for each epoch. As a part of a checkpoint, it goes on
/// from where it was saved.
///
///     io::Batches batches(images.size(0), 64);
///     while (batches.epoch() < 10) {
///       const Tensor index = batches.next();
///       step(images[index], labels[index]);
///     }
class Batches {
 public:
  Batches(std::int64_t count, std::int64_t batch_size, const BatchesOptions& options = {});

  /// The indices of the next batch, in i64.
  Tensor next();
  /// The epoch that the next batch belongs to, from 0.
  std::int64_t epoch() const { return epoch_; }
  /// The batches in an epoch.
  std::int64_t size() const;

  /// The seed, the count, the epoch, and how many of its items have been taken.
  StateDict state_dict() const;
  /// Restores them. The count must be the same, but the batch size may differ.
  void load_state_dict(const StateDict& state);

 private:
  void end_spent_epoch();

  std::int64_t count_, batch_size_;
  bool drop_last_;
  Device device_;
  std::int64_t seed_ = 0, epoch_ = 0, taken_ = 0;
  Tensor order_;  // of this epoch, once it is needed
};

}  // namespace mantissa::io
