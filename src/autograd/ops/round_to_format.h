// From a Format to the call of the kernel that rounds to it. `quantize` and every recipe come here.
#pragma once

#include "../policy/quantizer.h"

namespace mantissa::detail {

struct RoundingPlan {
  Format format;
  Rounding rounding = Rounding::nearest;
  /// Of the result. In FP8, the result is the codes of a matrix, and its `step` has the scale of each block.
  DType dtype = DType::f32;
  bool has_step = false;          ///< the tensor's scale goes into the result's `step`, and not into its values
  bool transforms = false;        ///< by Hadamard's matrix, which pads the axis to a multiple of 16
  std::optional<Role> role = {};  ///< with one, an observer is told
};

/// While this is on, stochastic rounding leaves the thread's generator where it is. A run that rounds then draws the
/// same dropout as one that does not, which `compare` depends on.
bool& rounding_spares_generator();

/// Blocks run along `axis`.
Quantized round_to_format(const Array& values, std::int64_t axis, const RoundingPlan& plan);

/// The transform alone, along an axis of a matrix, and on the tape.
Tensor hadamard_transform(const Tensor& matrix, std::int64_t axis);

}  // namespace mantissa::detail
