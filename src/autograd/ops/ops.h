// The ops. All are differentiable to any order, unless their result is an integer or a boolean. Inputs broadcast and
// promote. Whatever the dtype, an op computes in at least f32 and rounds its result once.
#pragma once

#include <limits>

#include "../tensor.h"

namespace mantissa {

// ---- Elementwise

/// Arithmetic. Integers wrap; `div`, `pow` and the functions below turn them into the default floating type.
Tensor add(const Operand& a, const Operand& b);
Tensor sub(const Operand& a, const Operand& b);
Tensor mul(const Operand& a, const Operand& b);
Tensor div(const Operand& a, const Operand& b);
Tensor pow(const Operand& a, const Operand& b);
Tensor neg(const Tensor& x);
Tensor abs(const Tensor& x);
Tensor square(const Tensor& x);

/// -1, 0 or 1.
Tensor sign(const Tensor& x);
/// Rounding to integers. `round` takes ties to the even one.
Tensor floor(const Tensor& x);
Tensor ceil(const Tensor& x);
Tensor round(const Tensor& x);

/// The functions of <cmath>, with 1 / x and 1 / sqrt(x).
Tensor reciprocal(const Tensor& x);
Tensor sqrt(const Tensor& x);
Tensor rsqrt(const Tensor& x);
Tensor exp(const Tensor& x);
Tensor expm1(const Tensor& x);
Tensor log(const Tensor& x);
Tensor log2(const Tensor& x);
Tensor log1p(const Tensor& x);
Tensor sin(const Tensor& x);
Tensor cos(const Tensor& x);
Tensor tan(const Tensor& x);
Tensor asin(const Tensor& x);
Tensor acos(const Tensor& x);
Tensor atan(const Tensor& x);
Tensor atan2(const Operand& a, const Operand& b);
Tensor sinh(const Tensor& x);
Tensor cosh(const Tensor& x);
Tensor tanh(const Tensor& x);
Tensor erf(const Tensor& x);

/// 1 / (1 + e^-x).
Tensor sigmoid(const Tensor& x);
/// log(1 + e^x).
Tensor softplus(const Tensor& x);
/// max(x, 0).
Tensor relu(const Tensor& x);
/// x where it is positive, and `negative_slope` x elsewhere.
Tensor leaky_relu(const Tensor& x, double negative_slope = 0.01);
/// x sigmoid(x).
Tensor silu(const Tensor& x);
/// x times the normal distribution function, and its approximation with tanh.
Tensor gelu(const Tensor& x);
Tensor gelu_tanh(const Tensor& x);

/// The larger or smaller of each pair. NaN wins, and a tie shares the gradient.
Tensor maximum(const Operand& a, const Operand& b);
Tensor minimum(const Operand& a, const Operand& b);
/// `x` held between `min` and `max`. NaN stays NaN.
Tensor clamp(const Tensor& x, const Operand& min, const Operand& max);
/// `a` where the boolean `condition` holds, and `b` elsewhere.
Tensor where(const Tensor& condition, const Operand& a, const Operand& b);

/// Comparisons and tests, which give booleans.
Tensor eq(const Operand& a, const Operand& b);
Tensor ne(const Operand& a, const Operand& b);
Tensor lt(const Operand& a, const Operand& b);
Tensor le(const Operand& a, const Operand& b);
Tensor gt(const Operand& a, const Operand& b);
Tensor ge(const Operand& a, const Operand& b);
Tensor isnan(const Tensor& x);
Tensor isinf(const Tensor& x);
Tensor isfinite(const Tensor& x);

/// Logic, in which any value but zero is true.
Tensor logical_and(const Operand& a, const Operand& b);
Tensor logical_or(const Operand& a, const Operand& b);
Tensor logical_xor(const Operand& a, const Operand& b);
Tensor logical_not(const Tensor& x);

inline Tensor operator+(const Operand& a, const Operand& b) { return add(a, b); }
inline Tensor operator-(const Operand& a, const Operand& b) { return sub(a, b); }
inline Tensor operator*(const Operand& a, const Operand& b) { return mul(a, b); }
inline Tensor operator/(const Operand& a, const Operand& b) { return div(a, b); }
inline Tensor operator-(const Tensor& x) { return neg(x); }
inline Tensor operator==(const Operand& a, const Operand& b) { return eq(a, b); }
inline Tensor operator!=(const Operand& a, const Operand& b) { return ne(a, b); }
inline Tensor operator<(const Operand& a, const Operand& b) { return lt(a, b); }
inline Tensor operator<=(const Operand& a, const Operand& b) { return le(a, b); }
inline Tensor operator>(const Operand& a, const Operand& b) { return gt(a, b); }
inline Tensor operator>=(const Operand& a, const Operand& b) { return ge(a, b); }
inline Tensor operator&&(const Tensor& a, const Tensor& b) { return logical_and(a, b); }
inline Tensor operator||(const Tensor& a, const Tensor& b) { return logical_or(a, b); }
inline Tensor operator!(const Tensor& x) { return logical_not(x); }

// ---- Reductions. With no axes they reduce them all; `keepdim` leaves the reduced axes in place with size 1.

/// Integers and booleans sum to i64.
Tensor sum(Tensor x, const Axes& axes = {}, bool keepdim = false);
Tensor mean(Tensor x, const Axes& axes = {}, bool keepdim = false);
/// The extreme values. NaN wins, and ties share the gradient.
Tensor max(Tensor x, const Axes& axes = {}, bool keepdim = false);
Tensor min(Tensor x, const Axes& axes = {}, bool keepdim = false);
/// Where the first extreme value is. Over several axes, the place is counted in row-major order.
Tensor argmax(const Tensor& x, const Axes& axes = {}, bool keepdim = false);
Tensor argmin(const Tensor& x, const Axes& axes = {}, bool keepdim = false);
/// Whether any or all of the values are not zero.
Tensor any(const Tensor& x, const Axes& axes = {}, bool keepdim = false);
Tensor all(const Tensor& x, const Axes& axes = {}, bool keepdim = false);
/// The vector norm sum(|x|^p)^(1/p), for a `p` from 1 to infinity. Its gradient at zero is zero.
Tensor norm(Tensor x, double p = 2, const Axes& axes = {}, bool keepdim = false);
/// log(sum(exp(x))), without overflow.
Tensor logsumexp(Tensor x, const Axes& axes = {}, bool keepdim = false);

/// Options of `var`.
struct VarOptions {
  double correction = 1;  ///< the sum of squares is divided by the count minus this
  bool keepdim = false;
};
/// The variance.
Tensor var(Tensor x, const Axes& axes = {}, const VarOptions& options = {});

// ---- Along one axis

Tensor softmax(Tensor x, std::int64_t axis);
Tensor log_softmax(Tensor x, std::int64_t axis);
/// Running sums. Integers and booleans give i64.
Tensor cumsum(Tensor x, std::int64_t axis);

/// The result of `topk`.
struct TopK {
  Tensor values;
  Tensor indices;
};
/// The `k` largest or smallest values, in order. NaN counts as largest, and equal values keep their order.
TopK topk(Tensor x, std::int64_t k, std::int64_t axis = -1, bool largest = true);

// ---- Views, which share the input's numbers

/// One size may be -1. Copies only if the strides allow no view.
Tensor reshape(const Tensor& x, const Shape& shape);
/// Merges the axes from `first` to `last`, like `reshape`.
Tensor flatten(const Tensor& x, std::int64_t first = 0, std::int64_t last = -1);
/// Removes an axis of size 1, or adds one.
Tensor squeeze(const Tensor& x, std::int64_t axis);
Tensor unsqueeze(const Tensor& x, std::int64_t axis);
/// Swaps two axes.
Tensor transpose(const Tensor& x, std::int64_t a, std::int64_t b);
/// Axis i of the result is axis `order[i]` of `x`.
Tensor permute(const Tensor& x, const Axes& order);
/// Repeats `x` to a shape that it broadcasts to. A size of -1 keeps the axis as it is.
Tensor expand(const Tensor& x, const Shape& shape);
/// As Python's `x[start:end:step]` on one axis: negative bounds count from the end, and bounds are clipped.
Tensor slice(const Tensor& x, std::int64_t axis, std::int64_t start,
             std::int64_t end = std::numeric_limits<std::int64_t>::max(), std::int64_t step = 1);
/// One entry along an axis, which the result lacks.
Tensor select(const Tensor& x, std::int64_t axis, std::int64_t index);
/// Pieces of `size` along an axis, of which the last may be smaller, or pieces of the given sizes.
std::vector<Tensor> split(const Tensor& x, std::int64_t size, std::int64_t axis = 0);
std::vector<Tensor> split(const Tensor& x, const std::vector<std::int64_t>& sizes, std::int64_t axis = 0);
inline std::vector<Tensor> split(const Tensor& x, std::initializer_list<std::int64_t> sizes, std::int64_t axis = 0) {
  return split(x, std::vector(sizes), axis);
}

// ---- Copying and indexing. Indices are integers from 0; any other is an error.

/// A contiguous copy.
Tensor clone(const Tensor& x);
/// Joins tensors along an axis that they have, or along a new one.
Tensor concat(std::vector<Tensor> tensors, std::int64_t axis = 0);
Tensor stack(std::vector<Tensor> tensors, std::int64_t axis = 0);
/// Adds `value` around `x`. `widths` holds (before, after) for the last axis, then for the one before it, and so on.
Tensor pad(const Tensor& x, const std::vector<std::int64_t>& widths, double value = 0);
/// Zeroes what lies above, or below, the given diagonal of the last two axes.
Tensor tril(const Tensor& x, std::int64_t diagonal = 0);
Tensor triu(const Tensor& x, std::int64_t diagonal = 0);
/// For axis 1 of three: result[i, j, k] = x[i, index[i, j, k], k].
Tensor gather(const Tensor& x, std::int64_t axis, const Tensor& index);
/// The entries along an axis that a list of indices names.
Tensor index_select(const Tensor& x, std::int64_t axis, const Tensor& index);
/// For axis 1 of three: a copy of `x` in which x[i, index[i, j, k], k] += source[i, j, k].
Tensor scatter_add(Tensor x, std::int64_t axis, const Tensor& index, Tensor source);
/// Writes entry i of `source` along an axis over entry `index[i]` of `x`, in place. No index may repeat.
const Tensor& index_copy_(const Tensor& x, std::int64_t axis, const Tensor& index, const Tensor& source);
/// Adds a last axis of `classes`, which is 1 at each index and 0 elsewhere, in i64.
Tensor one_hot(const Tensor& index, std::int64_t classes);

// ---- Products

/// The matrix product of the last two axes; the others broadcast. A vector counts as a row on the left, and as a
/// column on the right.
Tensor matmul(Tensor a, Tensor b);
/// x times the transpose of `weight` [out, in], plus an optional `bias` [out].
Tensor linear(Tensor x, Tensor weight, Tensor bias = {});

// ---- Losses

/// What a loss does with its terms.
enum class Reduction : std::uint8_t {
  none,
  mean,
  sum,
  batchmean,  ///< the sum, divided by the size of the first axis
};

/// Options of the elementwise losses, whose target has the input's shape or broadcasts to it.
struct LossOptions {
  Reduction reduction = Reduction::mean;
};
/// (input - target)^2.
Tensor mse_loss(Tensor input, Tensor target, const LossOptions& options = {});
/// |input - target|.
Tensor l1_loss(Tensor input, Tensor target, const LossOptions& options = {});
/// The cross-entropy of sigmoid(logits) against probabilities, without overflow.
Tensor binary_cross_entropy_with_logits(Tensor logits, Tensor target, const LossOptions& options = {});

/// Options of `cross_entropy`.
struct CrossEntropyOptions {
  std::int64_t ignore_index = -100;  ///< items with this label add nothing, and do not count in the mean
  Reduction reduction = Reduction::mean;
  Tensor weight = {};          ///< of each class; the mean over labels then divides by the sum of their weights
  double label_smoothing = 0;  ///< the share of the target that is spread evenly over the classes
};
/// -log softmax(logits)[label]. Logits are [classes], [N, classes] or [N, classes, ...], and labels lack that axis.
/// Floating "labels" of the logits' shape are the classes' probabilities.
Tensor cross_entropy(Tensor logits, const Tensor& labels, const CrossEntropyOptions& options = {});

}  // namespace mantissa
