// Layer, RMS and batch norm. Each standardises rows, and those of batch norm are its channels.
#include <algorithm>
#include <cmath>

#include "../../tensor/kernels.h"
#include "common.h"
#include "model_ops.h"
#include "norm_scope.h"
#include "ops.h"
#include "statistics.h"

namespace mantissa {

using namespace detail;
using std::int64_t;

namespace {

/// A parameter for each channel, as it broadcasts over [N, C, ...].
Tensor along_channels(const Tensor& values, const Tensor& x) {
  Shape shape{values.numel()};
  while (shape.size() + 1 < x.shape().size()) shape.push_back(1);
  return reshape(values, shape);
}

/// The op, and its backward. Saved: x, the weight, and the statistics.
struct Norm {
  const char* name;
  std::optional<NormalizeOp> op;  // none for batch norm
  Axes axes;                      // that one row covers
  double eps;
  DType compute;

  /// Returns y, and the statistics.
  std::pair<Tensor, Tensor> forward(const Tensor& x, const Tensor& weight, const Tensor& bias, DType dtype) const {
    const Shape rows = reduced_shape(x.shape(), axis_set(name, axes, x.shape().size()), false);
    const Tensor statistics = wrap(Array({moment_count, product(rows, 0, rows.size())}, compute, x.device()));
    const Tensor y = wrap(Array(x.shape(), dtype, x.device()));
    const Array in = for_kernel(array_of(x));
    const Array out = for_kernel(array_of(y));
    if (x.numel() > 0) {
      launch({name,
              op ? Kind(kind::Normalize{*op, eps}) : kind::BatchNorm{eps},
              compute,
              {&out, &array_of(statistics)},
              {&in, array_if(weight), array_if(bias)}});
    } else {
      fill(array_of(statistics), 0);
    }
    if (Entry* entry = put_on_tape(y, name, {&x, &weight, &bias})) {
      for (const Tensor* value : {&x, &weight, &statistics}) entry->save(*value);
      entry->backward = *this;
    }
    return {y, statistics};
  }

  void operator()(Backward& b) const { is_grad_enabled() || b.grad().numel() == 0 ? composed(b) : fused(b); }

  /// Batch norm's kernels take images.
  Array for_kernel(const Array& x) const {
    if (op) return x;
    const Shape& shape = x.shape();
    return contiguous(x).reshaped(x.rank() == 4 ? shape : Shape{shape[0], shape[1], product(shape, 2, x.rank()), 1});
  }

  void fused(Backward& b) const {
    const Array x = for_kernel(b.saved_array(0));
    const Array g = for_kernel(array_of(b.grad()));
    const Tensor sum = b.take_sum(0);  // such as the gradient along a residual connection
    const Array addend = sum.defined() ? for_kernel(array_of(sum)) : Array();
    Array gradients[3];
    for (std::size_t i = 0; i < 3; ++i) gradients[i] = b.needs(i) ? Array(b.shape(i), b.dtype(i), x.device()) : Array();
    const Array dx = b.needs(0) ? for_kernel(gradients[0]) : Array();
    launch({name,
            op ? Kind(kind::NormalizeBackward{*op, eps}) : kind::BatchNormBackward{},
            compute,
            {if_defined(dx), if_defined(gradients[1]), if_defined(gradients[2])},
            {&x, if_defined(b.saved_array(1)), &b.saved_array(2), &g, if_defined(addend)}});
    for (std::size_t i = 0; i < 3; ++i) {
      if (b.needs(i)) b.give(i, wrap(std::move(gradients[i])));
    }
  }

  void composed(Backward& b) const {
    const Tensor x = b.saved(0).to(compute);
    const Tensor g = b.grad().to(compute);
    const bool per_row = !op;
    auto centred = [&](const Tensor& values) {
      return op == NormalizeOp::rms ? values : values - mean(values, axes, true);
    };
    // The norm is taken of a row that the saved mean and gain have standardised already, so that nothing cancels or
    // overflows. Any constants would give the same function of x, so those two need no gradient.
    auto saved = [&, shape = reduced_shape(x.shape(), axis_set(name, axes, x.shape().size()), true)](Moment which) {
      return reshape(b.saved(2)[which], shape);
    };
    const Tensor scale = saved(moment_gain);
    const Tensor difference = centred((x * 0.5 - saved(moment_mean) * 0.5) * (2 * scale));
    const Tensor correction = rsqrt(mean(square(difference), axes, true) + square(std::sqrt(eps) * scale));
    const Tensor u = difference * correction;
    const Tensor gain = scale * correction;
    const Tensor weight = b.saved(1);
    const Tensor h = !weight.defined() ? g : g * (per_row ? along_channels(weight, x) : weight);
    if (b.needs(0)) b.give(0, (centred(h) - u * mean(h * u, axes, true)) * gain);
    if (b.needs(1)) b.give(1, per_row ? sum(g * u, axes) : g * u);
    if (b.needs(2)) b.give(2, per_row ? sum(g, axes) : g);
  }
};

Tensor trailing_norm(const OpInfo& op, NormalizeOp how, Tensor x, Tensor weight, Tensor bias,
                     std::optional<double> eps) {
  const Array& in = array_of(x, op.name);
  const Tensor& sizes = weight.defined() ? weight : bias;
  const std::size_t count = sizes.defined() ? sizes.shape().size() : 1;
  if (in.rank() == 0) fail(op.name, "needs an axis to normalise, but got ", in);
  Axes axes;
  Shape row;
  for (std::size_t axis = in.rank() - std::clamp<std::size_t>(count, 1, in.rank()); axis < in.rank(); ++axis) {
    axes.push_back(static_cast<int64_t>(axis));
    row.push_back(in.shape()[axis]);
  }
  for (const auto& [what, parameter] : {std::pair("weight", weight), std::pair("bias", bias)}) {
    if (parameter.defined() && parameter.shape() != row) {
      fail(op.name, "the ", what, " ", array_of(parameter), " does not match the last axes ", row, " of ", in);
    }
  }
  const NormScope scope(op, x, weight, bias, eps.value_or(0));
  const DType compute = compute_type(scope.dtype());
  const double usual_eps = how == NormalizeOp::rms ? finfo(compute).eps : 1e-5;
  return Norm{op.name, how, axes, eps.value_or(usual_eps), compute}.forward(x, weight, bias, scope.dtype()).first;
}

}  // namespace

Tensor layer_norm(Tensor x, Tensor weight, Tensor bias, const NormOptions& options) {
  return trailing_norm(op::layer_norm, NormalizeOp::layer, std::move(x), std::move(weight), std::move(bias),
                       options.eps);
}

Tensor rms_norm(Tensor x, Tensor weight, const NormOptions& options) {
  return trailing_norm(op::rms_norm, NormalizeOp::rms, std::move(x), std::move(weight), {}, options.eps);
}

Tensor batch_norm(Tensor x, const Tensor& running_mean, const Tensor& running_var, Tensor weight, Tensor bias,
                  const BatchNormOptions& options) {
  const char* name = op::batch_norm.name;
  const Array in = array_of(x, name);
  if (in.rank() < 2) fail(name, "needs an input [N, C, ...], but got ", in);
  const int64_t channels = in.shape()[1];
  for (const auto& [what, each] : {std::pair("running mean", running_mean), std::pair("running variance", running_var),
                                   std::pair("weight", weight), std::pair("bias", bias)}) {
    if (!each.defined()) continue;
    if (each.shape() != Shape{channels} || !is_floating(each.dtype())) {
      fail(name, "the ", channels, " channels of ", in, " need a floating ", what, " of [", channels, "], but got ",
           array_of(each));
    }
    require_same_device(name, in, array_of(each));
  }
  if (running_mean.defined() != running_var.defined() || (!options.training && !running_mean.defined())) {
    fail(name, "needs both running statistics, or with {.training = true} neither");
  }
  require_probability(name, "momentum", options.momentum);
  const NormScope scope(op::batch_norm, x, weight, bias, options.eps);
  const DType compute = compute_type(scope.dtype());

  if (!options.training) {
    auto each = [&](const Tensor& values) { return along_channels(values.to(compute), x); };
    const Tensor gain = rsqrt(each(running_var) + options.eps);
    const Tensor y = standardize(x, each(running_mean), weight.defined() ? gain * each(weight) : gain);
    return scope.finish(bias.defined() ? y + each(bias) : y);
  }

  const auto count = static_cast<double>(in.numel()) / static_cast<double>(std::max<int64_t>(channels, 1));
  if (count == 1)
    fail(name, "training needs more than one value in each channel, but got ", in, ": use a larger batch, or eval()");
  Axes axes{0};
  for (std::size_t axis = 2; axis < in.rank(); ++axis) axes.push_back(static_cast<int64_t>(axis));
  const auto result = Norm{name, {}, axes, options.eps, compute}.forward(x, weight, bias, scope.dtype());
  if (running_mean.defined() && count > 0) {
    const ObservedBy nobody(nullptr);
    // Outside a step nothing else would stop one bad batch from spoiling the statistics for good.
    const Tensor unbiased = result.second[moment_variance] * (count / (count - 1));
    const Tensor usable = all(isfinite(result.second[moment_mean]) && isfinite(unbiased));
    auto move = [&](const Tensor& running, const Tensor& toward) {
      update_statistic(running,
                       [&](const Tensor& old) { return where(usable, old + options.momentum * (toward - old), old); });
    };
    move(running_mean, result.second[moment_mean]);
    move(running_var, unbiased);
  }
  return result.first;
}

}  // namespace mantissa
