// The ops of convolutional networks and transformers. What ops.h says holds here too. `{}` stands for no weight or
// bias.
#pragma once

#include <optional>

#include "../tensor.h"

namespace mantissa {

// ---- Images, which are [N, C, H, W] or [C, H, W]

/// A size in both directions of an image: one number, or {height, width}.
struct Size2d {
  Size2d(std::int64_t both) : height(both), width(both) {}
  Size2d(std::int64_t rows, std::int64_t columns) : height(rows), width(columns) {}
  std::int64_t height, width;
};

/// Options of `conv2d`.
struct Conv2dOptions {
  Size2d stride = 1;
  Size2d padding = 0;       ///< zeros on both sides
  Size2d dilation = 1;      ///< the distance between a kernel's elements
  std::int64_t groups = 1;  ///< each group of filters sees only its own share of the channels
};
/// Slides each filter of `weight` [out, C / groups, height, width] over `x`, and adds its `bias` [out].
Tensor conv2d(Tensor x, Tensor weight, Tensor bias = {}, const Conv2dOptions& options = {});

/// Options of `conv1d`, which are those of `conv2d` along one axis.
struct Conv1dOptions {
  std::int64_t stride = 1, padding = 0, dilation = 1, groups = 1;
};
/// The same for sequences [N, C, L] or [C, L], and a `weight` [out, C / groups, length].
Tensor conv1d(const Tensor& x, const Tensor& weight, Tensor bias = {}, const Conv1dOptions& options = {});

/// Options of `conv_transpose2d`. But for `output_padding`, they are those of the `conv2d` that it is the transpose of.
struct ConvTranspose2dOptions {
  Size2d stride = 1;
  Size2d padding = 0;
  Size2d output_padding = 0;  ///< more rows and columns at the far ends: fewer than the stride or the dilation
  Size2d dilation = 1;
  std::int64_t groups = 1;
};
/// Spreads each pixel of `x` over a window, by a `weight` [C, out / groups, height, width], and adds a `bias` [out].
Tensor conv_transpose2d(Tensor x, Tensor weight, Tensor bias = {}, const ConvTranspose2dOptions& options = {});

/// Options of pooling.
struct PoolOptions {
  std::optional<Size2d> stride = {};  ///< by default the window
  Size2d padding = 0;                 ///< at most half of the window
  Size2d dilation = 1;                ///< the distance between a window's elements
  bool ceil_mode = false;             ///< keeps a last window that reaches past the padding, of which that part is void
};
/// The largest value in each window. NaN wins, and the first of a tie gets the gradient.
Tensor max_pool2d(Tensor x, Size2d window, const PoolOptions& options = {});
/// The mean of each window, in which padding counts as zeros.
Tensor avg_pool2d(Tensor x, Size2d window, const PoolOptions& options = {});

// ---- Norms. Under autocast, a weight or a bias does not widen the result.

/// Options of `layer_norm` and `rms_norm`.
struct NormOptions {
  std::optional<double> eps = {};  ///< added to the variance; by default 1e-5, or for RMS the epsilon of f32 or f64
};
/// (x - mean) / deviation x weight + bias, over the last axis, or over as many as the weight has.
Tensor layer_norm(Tensor x, Tensor weight = {}, Tensor bias = {}, const NormOptions& options = {});
/// x / sqrt(mean(x^2)) x weight, likewise.
Tensor rms_norm(Tensor x, Tensor weight = {}, const NormOptions& options = {});

/// Options of `batch_norm`.
struct BatchNormOptions {
  bool training = false;  ///< use the batch's own statistics, and move the running ones toward them
  double momentum = 0.1;  ///< how far they move
  double eps = 1e-5;
};
/// Normalises each channel of `x` [N, C, ...]. The other tensors are [C], and training needs none of them.
Tensor batch_norm(Tensor x, const Tensor& running_mean, const Tensor& running_var, Tensor weight = {}, Tensor bias = {},
                  const BatchNormOptions& options = {});

// ---- Sequences

/// Options of `embedding`.
struct EmbeddingOptions {
  std::optional<std::int64_t> padding_idx = {};  ///< a row that gets no gradient
};
/// The row of `weight` [count, width] for each index.
Tensor embedding(const Tensor& indices, const Tensor& weight, const EmbeddingOptions& options = {});

/// In training, zeroes each value with probability `p`, and divides the others by 1 - p. Otherwise returns `x`.
Tensor dropout(const Tensor& x, double p = 0.5, bool training = true);

/// Which key the first causal query goes with, where there are more keys than queries, or fewer.
enum class Align : std::uint8_t {
  start,  ///< query i sees keys 0 to i
  end,    ///< the last query sees all keys, as it should when the earlier ones come from a cache
};

/// Options of `attention`.
struct AttentionOptions {
  bool causal = false;  ///< query i sees only keys 0 to i
  /// It broadcasts to [..., T, S]. A boolean one is true where a query sees a key. A floating one is added to the
  /// scores, and -inf there hides a key.
  Tensor mask = {};
  double dropout = 0;                ///< of the weights; pass 0 in evaluation
  std::optional<double> scale = {};  ///< by default 1 / sqrt(D)
  std::optional<Align> align = {};   ///< by default `start`, with a warning if there are fewer queries than keys
};
/// softmax(q k' scale) v, for q [..., T, D], k [..., S, D] and v [..., S, E], whose leading axes broadcast.
/// The heads are axis -3. k and v may have fewer than q, by a whole factor n: then head h of q uses their head h / n.
/// A query that sees no key gives zeros.
Tensor attention(Tensor q, Tensor k, Tensor v, const AttentionOptions& options = {});

}  // namespace mantissa
