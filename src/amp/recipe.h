// A recipe for low-precision training: how each operand of each of a linear layer's three products is rounded.
#pragma once

#include <functional>

#include "../autograd/ops/formats.h"

namespace mantissa::amp {

/// A format, and how to round to it.
struct Quantization {
  Format format = {};
  Rounding rounding = Rounding::nearest;
  /// A rounding of your own, which comes before the format's. It gets a copy of the operand in f32, and the axis that
  /// the product sums over, and returns values of the same shape. Gradients pass straight through it.
  std::function<Tensor(const Tensor& operand, std::int64_t axis)> function = {};

  /// Functions cannot be compared, so one that has a function equals no other.
  friend bool operator==(const Quantization& a, const Quantization& b) {
    return &a == &b || (a.format == b.format && a.rounding == b.rounding && !a.function && !b.function);
  }
};

/// The formats of the operands of linear layers, matrix products, convolutions and attention. Each is f32 by default.
struct Simulation {
  Quantization weights = {};
  Quantization activations = {};
  Quantization gradients = {};

  friend bool operator==(const Simulation&, const Simulation&) = default;
};

/// What both operands of a product are multiplied by, along its sum, before they are rounded. It cancels in the
/// product.
enum class Transform : std::uint8_t {
  none,
  hadamard,  ///< of 16 values with fixed random signs, which spreads an outlier over them
};

/// For y = x w' with the gradient g. Each product takes its blocks along its own sum, and rounds the original values.
struct Recipe {
  struct Forward {
    Quantization input = {}, weight = {};
    Transform transform = Transform::none;
    friend bool operator==(const Forward&, const Forward&) = default;
  };
  struct InputGradient {
    Quantization gradient = {}, weight = {};
    Transform transform = Transform::none;
    friend bool operator==(const InputGradient&, const InputGradient&) = default;
  };
  struct WeightGradient {
    Quantization gradient = {}, input = {};
    Transform transform = Transform::none;
    friend bool operator==(const WeightGradient&, const WeightGradient&) = default;
  };

  Forward forward = {};                 ///< x w', which sums over the input features
  InputGradient input_gradient = {};    ///< g w, over the output features
  WeightGradient weight_gradient = {};  ///< g' x, over the tokens

  /// Where it applies, if not everywhere, and where it does not. Both take the names that `keep_f32` takes.
  std::vector<std::string> layers = {}, except = {};
  /// Whether it also covers `matmul`, convolutions and attention. Those round their operands as `forward` does, and
  /// the gradient of their result as `input_gradient` does, each once.
  bool all_products = false;

  /// The recipe for linear layers that rounds each role alike in both of its products.
  static Recipe of(const Simulation& formats);
  /// That of a mode: fp8-block, nvfp4, mxfp8, mxfp8-round-up, mxfp4, or one such as e5m3.
  static Recipe named(const std::string& mode);

  friend bool operator==(const Recipe&, const Recipe&) = default;
};

}  // namespace mantissa::amp
