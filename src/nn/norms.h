// Norm layers. Their weights start at 1 and their biases at 0, and they stay in f32 among 16-bit weights.
#pragma once

#include "layers.h"

namespace mantissa::nn {

/// Options of `LayerNorm`.
struct LayerNormOptions {
  double eps = 1e-5;
  bool elementwise_affine = true;  ///< false leaves out both the weight and the bias
  bool bias = true;
};

/// `layer_norm` over the last axis, or over several.
class LayerNorm : public Layer {
 public:
  explicit LayerNorm(const Axes& sizes, const LayerNormOptions& options = {});
  Tensor forward(const Tensor& x) override;

 private:
  Shape sizes_;
  double eps_;
};

/// `rms_norm`, likewise.
class RMSNorm : public Layer {
 public:
  explicit RMSNorm(const Axes& sizes, const NormOptions& options = {});
  Tensor forward(const Tensor& x) override { return rms_norm(x, weight(), options_); }

 private:
  NormOptions options_;
};

/// Options of `GroupNorm`.
struct GroupNormOptions {
  double eps = 1e-5;
  bool affine = true;  ///< false leaves out the weight and the bias
};

/// `group_norm` for inputs [N, channels, ...].
class GroupNorm : public Layer {
 public:
  GroupNorm(std::int64_t groups, std::int64_t channels, const GroupNormOptions& options = {});
  Tensor forward(const Tensor& x) override { return group_norm(x, groups_, weight(), bias(), {eps_}); }

 private:
  std::int64_t groups_;
  double eps_;
};

/// Options of `BatchNorm`.
struct BatchNormOptions {
  double eps = 1e-5;
  double momentum = 0.1;
  bool affine = true;  ///< false leaves out the weight and the bias
};

/// `batch_norm` for inputs [N, channels, ...], with running statistics for eval mode.
class BatchNorm : public Layer {
 public:
  explicit BatchNorm(std::int64_t channels, const BatchNormOptions& options = {});
  Tensor forward(const Tensor& x) override;

  const Tensor& running_mean() const { return mean_; }
  const Tensor& running_var() const { return variance_; }

 private:
  BatchNormOptions options_;
  Tensor mean_, variance_, batches_;
};

using BatchNorm1d = BatchNorm;
using BatchNorm2d = BatchNorm;

}  // namespace mantissa::nn
