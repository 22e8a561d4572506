// A plan for running the three products of a linear layer on quantised operands. The policy makes one for each use of a
// layer, and the layer's entry keeps it for backward.
#pragma once

#include "tape.h"

namespace mantissa::detail {

enum class Role : std::uint8_t { input, weight, gradient };

/// Stands for `codes` times `step`.
struct Quantized {
  Array codes;
  Array step;  // one f32
};

class Quantizer {
 public:
  virtual ~Quantizer() = default;
  /// An input or a weight that comes again, from a recomputed block, gets the same scale again.
  virtual Quantized quantize(Role role, const Array& values) = 0;
};

/// `linear` for a matrix `x`, with its result in `dtype`. Gradients pass straight through the roundings.
Tensor quantized_linear(const Tensor& x, const Tensor& weight, const Tensor& bias, DType dtype,
                        const std::shared_ptr<Quantizer>& quantizer);

}  // namespace mantissa::detail
