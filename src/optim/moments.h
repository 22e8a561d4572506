// Adam's moments in each of their forms, and the way from one form to another (see tensor/kinds/moments.h).
#pragma once

#include "../autograd/tensor_state.h"
#include "first_order.h"

namespace mantissa::detail {

inline constexpr const char* moment_scales_key = "moment_scales";

/// Whether the moments are 8-bit codes, which then have scales.
bool has_block_moments(const ParameterState& state);
Array room_for_moment_scales(const Tensor& parameter);

/// Makes a parameter's moments if it has none, and converts those that a checkpoint or another precision has left in
/// another form.
void fit_moments(ParameterState& state, const Tensor& parameter, optim::Moments wanted);

}  // namespace mantissa::detail
