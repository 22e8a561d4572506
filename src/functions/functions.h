// Ops that are compositions of those in autograd/ops. What ops.h says holds here too.
#pragma once

#include <functional>

#include "../autograd/ops/model_ops.h"
#include "../autograd/ops/ops.h"

namespace mantissa {

// ---- Arranging

/// All the values along an axis in order, and where each came from. NaN is largest, and equal values keep their order.
TopK sort(const Tensor& x, std::int64_t axis = -1, bool descending = false);
Tensor argsort(const Tensor& x, std::int64_t axis = -1, bool descending = false);
/// A copy with the order along some axes reversed.
Tensor flip(const Tensor& x, const Axes& axes);
/// A copy in which entry i along an axis has moved to i + shift. Those that pass the end come in at the start.
Tensor roll(const Tensor& x, std::int64_t shift, std::int64_t axis);
/// A view of the elements whose index on axis `second` is that on `first` plus `offset`. They lie along a last axis.
Tensor diagonal(const Tensor& x, std::int64_t offset = 0, std::int64_t first = 0, std::int64_t second = 1);

// ---- Arithmetic

/// The product, and the running products. Integers and booleans give i64. Zeros have the right gradients.
Tensor prod(Tensor x, const Axes& axes = {}, bool keepdim = false);
Tensor cumprod(Tensor x, std::int64_t axis);
/// log |gamma(x)|.
Tensor lgamma(Tensor x);
/// log(sigmoid(x)), without overflow.
Tensor log_sigmoid(Tensor x);

/// Sums of products, in Einstein's notation: "bij,bjk->bik" is a batch of matrix products. A letter that the result
/// lacks is summed over, and "..." stands for any other axes. With no "->", the result has the letters that occur once.
Tensor einsum(const std::string& equation, const std::vector<Tensor>& operands);

// ---- Losses

/// Options of `huber_loss`.
struct HuberOptions {
  Reduction reduction = Reduction::mean;
  double delta = 1;
};
/// (input - target)^2 / 2 up to a distance of `delta`, and linear beyond.
Tensor huber_loss(Tensor input, Tensor target, const HuberOptions& options = {});

/// Options of `kl_div`.
struct KlDivOptions {
  Reduction reduction = Reduction::mean;  ///< of all terms; `batchmean` gives the mean divergence of the rows
  bool log_target = false;                ///< the target holds logarithms too
};
/// target (log(target) - input): the terms of the Kullback-Leibler divergence, for an `input` of log-probabilities.
Tensor kl_div(Tensor input, Tensor target, const KlDivOptions& options = {});

// ---- Images and sequences

/// Normalises each of `groups` runs of channels in each item of `x` [N, C, ...]. The weight and the bias are [C].
Tensor group_norm(Tensor x, std::int64_t groups, Tensor weight = {}, Tensor bias = {}, const NormOptions& options = {});

/// How `interpolate` makes a pixel.
enum class Interpolation : std::uint8_t {
  nearest,   ///< a copy of the one in which its top left corner lies
  bilinear,  ///< from the four whose centres are nearest to its own
};
/// Images resized to `size`.
Tensor interpolate(Tensor x, Size2d size, Interpolation mode = Interpolation::nearest);
/// Images reduced to `size`, by the mean of all the pixels that each new one overlaps.
Tensor adaptive_avg_pool2d(Tensor x, Size2d size);

/// Options of `rotary`.
struct RotaryOptions {
  double base = 10000;       ///< pair i of D / 2 turns by base^(-2 i / D) for each position
  bool interleaved = false;  ///< pair i is the features 2 i and 2 i + 1, and not i and i + D / 2
  Tensor frequencies = {};   ///< [D / 2], in place of those from the base
};
/// Rotary position embedding (Su and others, 2021) of `x` [..., T, D]. The positions broadcast to [..., T]. Whatever
/// the precision, the angles are f64.
Tensor rotary(Tensor x, const Tensor& positions, const RotaryOptions& options = {});

// ---- Derivatives of a function. They are differentiable in their turn, by `x` and by the parameters that `f` uses.

/// The derivative of each value of f(x) by each of x. Its shape is that of f(x), and then that of x.
Tensor jacobian(const std::function<Tensor(const Tensor&)>& f, const Tensor& x);
/// The second derivatives of an `f` with one value. Its shape is that of x, twice.
Tensor hessian(const std::function<Tensor(const Tensor&)>& f, const Tensor& x);

/// The result of `jvp`.
struct Jvp {
  Tensor value;
  Tensor tangent;
};
/// f(x), and its derivative in the direction of `tangent`: the Jacobian times that vector.
Jvp jvp(const std::function<Tensor(const Tensor&)>& f, const Tensor& x, const Tensor& tangent);

}  // namespace mantissa
