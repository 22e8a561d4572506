// A sharded optimizer divides every parameter among the ranks. Each rank keeps the moments and the master of its own
// part, which the update takes as if it were a whole parameter.
#pragma once

#include "../autograd/owners.h"
#include "optimizer.h"

namespace mantissa::detail {

class Sharding : public std::enable_shared_from_this<Sharding> {
 public:
  /// A part is whole packs of the kernels' widest loads, or with 8-bit moments, whole blocks of those.
  static constexpr std::int64_t smallest_unit = 8;

  Sharding(std::shared_ptr<Owners> its_owners, std::int64_t its_unit) : owners(std::move(its_owners)), unit(its_unit) {}

  static void require_divisible(const Tensor& parameter);
  Parts parts_of(const Tensor& parameter) const { return Parts::of(parameter.numel(), owners->size, unit); }
  /// This rank's part of a parameter, as a view with the same part of its gradient and its remainder.
  Tensor own_part(const Tensor& parameter) const;
  /// Views of this rank's part of a parameter's state.
  ParameterState own_part(const Tensor& parameter, const ParameterState& whole) const;
  /// The reverse, on the CPU, which all ranks must ask for together.
  ParameterState assembled(const Tensor& parameter, const ParameterState& own) const;

  const std::shared_ptr<Owners> owners;
  const std::int64_t unit;

 private:
  Parts parts_of(const Tensor& parameter, const std::string& name) const;
};

/// This rank's part of a narrow weight's remainder.
struct RemainderShard {
  std::shared_ptr<const Sharding> sharding;
  Tensor remainder;
};

/// Like `precise_value`, but if the remainder is sharded, it assembles that, and all ranks must ask for it together.
Tensor assembled_value(const Tensor& parameter);

/// Before an update with this sharding, or with none: assembles a remainder that another has divided in another way.
void fit_remainder(const Tensor& parameter, const Sharding* sharding);

/// The tensor that holds a weight's remainder, or this rank's part of it, if there is one.
Tensor held_remainder(const Tensor& parameter);
/// Like `keep_remainder`, but it only writes to that tensor.
void overwrite_remainder(const Tensor& parameter, const Tensor& value);

}  // namespace mantissa::detail
