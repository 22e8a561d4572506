#pragma once

#include "../functions/functions.h"
#include "module.h"

namespace mantissa::nn {

/// What the built-in layers with parameters have in common.
class Layer : public Module {
 public:
  /// Either may be undefined.
  const Tensor& weight() const { return weight_; }
  const Tensor& bias() const { return bias_; }

 protected:
  /// Registers those that are defined.
  void hold(const Tensor& weight, const Tensor& bias);

 private:
  Tensor weight_;
  Tensor bias_;
};

/// Options of `Linear`.
struct LinearOptions {
  bool bias = true;
};

/// `linear` with a weight [out_features, in_features]. It and the bias start uniform within 1 / sqrt(in_features).
class Linear : public Layer {
 public:
  Linear(std::int64_t in_features, std::int64_t out_features, const LinearOptions& options = {});
  /// With given values. A tensor that already is a parameter is shared: `Linear(embedding.weight())` ties the two.
  explicit Linear(const Tensor& weight, const Tensor& bias = {});
  Tensor forward(const Tensor& x) override;
};

/// Options of `Conv2d`: those of `conv2d`, and whether it has a bias.
struct Conv2dOptions {
  Size2d stride = 1;
  Size2d padding = 0;
  Size2d dilation = 1;
  std::int64_t groups = 1;
  bool bias = true;
};

/// `conv2d`. The weight and the bias start uniform within 1 / sqrt(the size of a filter).
class Conv2d : public Layer {
 public:
  Conv2d(std::int64_t in_channels, std::int64_t out_channels, Size2d kernel_size, const Conv2dOptions& options = {});
  Tensor forward(const Tensor& x) override { return conv2d(x, weight(), bias(), options_); }

 private:
  mantissa::Conv2dOptions options_;
};

/// Options of `Conv1d`, likewise.
struct Conv1dOptions {
  std::int64_t stride = 1, padding = 0, dilation = 1, groups = 1;
  bool bias = true;
};

/// `conv1d`, which starts like `Conv2d`.
class Conv1d : public Layer {
 public:
  Conv1d(std::int64_t in_channels, std::int64_t out_channels, std::int64_t kernel_size,
         const Conv1dOptions& options = {});
  Tensor forward(const Tensor& x) override { return conv1d(x, weight(), bias(), options_); }

 private:
  mantissa::Conv1dOptions options_;
};

/// Options of `ConvTranspose2d`, likewise.
struct ConvTranspose2dOptions {
  Size2d stride = 1;
  Size2d padding = 0;
  Size2d output_padding = 0;
  Size2d dilation = 1;
  std::int64_t groups = 1;
  bool bias = true;
};

/// `conv_transpose2d`. The weight and the bias start uniform within 1 / sqrt(the weights of one input channel).
class ConvTranspose2d : public Layer {
 public:
  ConvTranspose2d(std::int64_t in_channels, std::int64_t out_channels, Size2d kernel_size,
                  const ConvTranspose2dOptions& options = {});
  Tensor forward(const Tensor& x) override { return conv_transpose2d(x, weight(), bias(), options_); }

 private:
  mantissa::ConvTranspose2dOptions options_;
};

/// `embedding`. The weight starts standard normal, and its padding row zero.
class Embedding : public Layer {
 public:
  Embedding(std::int64_t count, std::int64_t width, const EmbeddingOptions& options = {});
  Tensor forward(const Tensor& indices) override { return embedding(indices, weight(), options_); }

 private:
  EmbeddingOptions options_;
};

/// A pooling op as a module.
template <Tensor (*function)(Tensor, Size2d, const PoolOptions&)>
class Pool2d : public Module {
 public:
  explicit Pool2d(Size2d window, const PoolOptions& options = {}) : window_(window), options_(options) {}
  Tensor forward(const Tensor& x) override { return function(x, window_, options_); }

 private:
  Size2d window_;
  PoolOptions options_;
};

using MaxPool2d = Pool2d<max_pool2d>;
using AvgPool2d = Pool2d<avg_pool2d>;

/// `adaptive_avg_pool2d` as a module.
class AdaptiveAvgPool2d : public Module {
 public:
  explicit AdaptiveAvgPool2d(Size2d size) : size_(size) {}
  Tensor forward(const Tensor& x) override { return adaptive_avg_pool2d(x, size_); }

 private:
  Size2d size_;
};

/// `dropout`, in training mode only.
class Dropout : public Module {
 public:
  explicit Dropout(double p = 0.5);
  Tensor forward(const Tensor& x) override { return dropout(x, p_, is_training()); }

 private:
  double p_;
};

/// Modules that run one after another, named "0", "1", ... Note that `Sequential(other)` is a copy, and so the same
/// module: to nest one alone, use `push_back`.
class Sequential : public Module {
 public:
  template <std::derived_from<Module>... Modules>
  explicit Sequential(Modules... layers) {
    become_list();
    (push_back(std::move(layers)), ...);
  }

  /// Appends a module.
  template <std::derived_from<Module> M>
  void push_back(M layer) {
    register_module(std::to_string(size()), std::move(layer));
  }
  std::size_t size() const;
  Module& operator[](std::size_t index) const;
  /// The same, with the layer's own type: `model.at<nn::Linear>(0).weight()`.
  template <std::derived_from<Module> M>
  M& at(std::size_t index) const {
    if (auto* layer = dynamic_cast<M*>(&(*this)[index])) return *layer;
    throw Error("Sequential: module " + std::to_string(index) + " is of another type");
  }
  Tensor forward(const Tensor& x) override;

 private:
  void become_list();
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
