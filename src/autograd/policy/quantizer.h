// A plan for running the three products of a linear layer on quantised operands. The policy makes one for each use of a
// layer, and the layer's entry keeps it for backward.
#pragma once

#include "../ops/formats.h"
#include "op_scope.h"

namespace mantissa::detail {

enum class Role : std::uint8_t { input, weight, gradient };

/// Stands for `codes` times `step`.
struct Quantized {
  Array codes;
  Array step = {};  // f32: one number, or one for each block of 128; with none, the codes are the values
  Array by_columns = {}, column_sums = {};
  bool is_transformed = false;  // by Hadamard's matrix, as the other operand of its product is
};

/// What else a layer needs of an operand. A quantizer may give it from the same pass, or leave it undefined.
struct Extras {
  bool by_columns = false;  ///< the codes with their columns along memory, for a product that sums over the rows
  std::optional<DType> column_sums = {};  ///< those of the values, for the gradient of a bias
};

class Quantizer {
 public:
  virtual ~Quantizer() = default;
  /// A matrix of a linear layer, for the product that sums over `axis`. An input or a weight that comes again, from a
  /// recomputed block, gets the same scale again.
  virtual Quantized quantize(Role role, const Array& values, std::int64_t axis, const Extras& extras) = 0;
  /// Whether the two products that an operand is in can share one quantisation of it.
  virtual bool serves_both_products(Role /*role*/) const { return true; }
  /// An operand of any other product, rounded but in its own dtype.
  virtual Array round(Role /*role*/, const Array& values, std::int64_t /*axis*/) { return values; }
};

/// Other numbers with the history of `original`, which is what makes a rounding straight-through.
Tensor standing_for(const Tensor& original, Array values);

/// Under a recipe for all products, these round an operand of a product, and the gradient of its result. Blocks run
/// along `axis`.
Tensor simulated(const OpScope& scope, const Tensor& operand, std::int64_t axis);
Tensor simulating_gradient(const OpScope& scope, Tensor result, std::int64_t axis);

/// `linear` for a matrix `x`, with its result in `dtype`. Gradients pass straight through the roundings.
Tensor quantized_linear(const Tensor& x, const Tensor& weight, const Tensor& bias, DType dtype,
                        std::shared_ptr<Quantizer> quantizer);

}  // namespace mantissa::detail
