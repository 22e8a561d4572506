#pragma once

#include "../autograd/ops.h"
#include "module.h"

namespace mantissa::nn {

/// Options of `Linear`.
struct LinearOptions {
  bool bias = true;
};

/// `linear(x, weight, bias)`. Both start uniform within 1 / sqrt(in_features).
class Linear : public Module {
 public:
  Linear(std::int64_t in_features, std::int64_t out_features, const LinearOptions& options = {});
  Tensor forward(const Tensor& x) override { return linear(x, weight_, bias_); }

  /// [out_features, in_features]
  const Tensor& weight() const { return weight_; }
  /// [out_features], or undefined.
  const Tensor& bias() const { return bias_; }

 private:
  Tensor weight_;
  Tensor bias_;
};

/// Modules that run one after another, named "0", "1", ... Note that `Sequential(other)` is a copy, and so the same
/// module: to nest one alone, use `push_back`.
class Sequential : public Module {
 public:
  template <std::derived_from<Module>... Layers>
  explicit Sequential(Layers... layers) {
    (push_back(std::move(layers)), ...);
  }

  /// Appends a module.
  template <std::derived_from<Module> Layer>
  void push_back(Layer layer) {
    register_module(std::to_string(size()), std::move(layer));
  }
  std::size_t size() const;
  Module& operator[](std::size_t index) const;
  /// The same, with the layer's own type: `model.at<nn::Linear>(0).weight()`.
  template <std::derived_from<Module> Layer>
  Layer& at(std::size_t index) const {
    if (auto* layer = dynamic_cast<Layer*>(&(*this)[index])) return *layer;
    throw Error("Sequential: module " + std::to_string(index) + " is of another type");
  }
  Tensor forward(const Tensor& x) override;
};

/// An op with no parameters as a module, such as `Activation<softplus>`.
template <Tensor (*function)(const Tensor&)>
class Activation : public Module {
 public:
  Tensor forward(const Tensor& x) override { return function(x); }
};

using ReLU = Activation<relu>;
using Tanh = Activation<tanh>;
using Sigmoid = Activation<sigmoid>;
using SiLU = Activation<silu>;
using GELU = Activation<gelu>;
using GELUTanh = Activation<gelu_tanh>;
using Softplus = Activation<softplus>;

/// `leaky_relu` as a module.
class LeakyReLU : public Module {
 public:
  explicit LeakyReLU(double negative_slope = 0.01) : negative_slope_(negative_slope) {}
  Tensor forward(const Tensor& x) override { return leaky_relu(x, negative_slope_); }

 private:
  double negative_slope_;
};

/// Merges all axes but the first.
class Flatten : public Module {
 public:
  Tensor forward(const Tensor& x) override { return flatten(x, 1); }
};

}  // namespace mantissa::nn
