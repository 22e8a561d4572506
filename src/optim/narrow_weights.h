// Weights narrower than f32, and their remainders: what keeps small updates from being lost (see
// tensor/kinds/update.h).
#pragma once

#include "../autograd/tape.h"

namespace mantissa::detail {

inline bool is_narrow(const Tensor& parameter) { return size_of(parameter.dtype()) < 4; }

/// Whether there is a place for the digits that a weight's dtype cannot hold. A frozen weight gets none, but keeps one
/// that it has, so that freezing it for a part of each step loses no updates.
inline bool keeps_remainder(const Tensor& parameter) {
  if (!is_narrow(parameter) || weight_state(parameter).rounds_at_random) return false;
  return parameter.requires_grad() || weight_state(parameter).has_remainder();
}

/// The operand that the update kernel takes for a narrow weight: its master, its compensation, or a fresh random key.
Tensor remainder_for_update(const Tensor& parameter);

/// The parameter's value to the full precision that is known. It is a view, unless there is a remainder.
Tensor precise_value(const Tensor& parameter);

/// Keeps the part of the f32 `value` that a narrow weight's dtype cannot hold. The weight itself is left alone.
void keep_remainder(const Tensor& parameter, const Tensor& value);

/// Stores the f32 `value` in a narrow weight, as an update would.
void assign_precisely(const Tensor& parameter, const Tensor& value);

}  // namespace mantissa::detail
