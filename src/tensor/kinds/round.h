// Rounding to any format, with scales for blocks, written once over a number type T for every back end.
#pragma once

#include <cmath>

#include "../rounding.h"
#include "kind.h"

namespace mantissa::detail {

/// The values of a format: evenly spaced below `smallest_normal`, and above it twice as far apart in each binade.
struct Grid {
  double smallest_normal = 0, eps = 0, largest = 0;

  template <class T>
  MANTISSA_SHARED T gap_at(T x) const {
    const T power = leading_power(x);
    return where(power > smallest_normal, power, smallest_normal) * eps;
  }

  bool operator==(const Grid&) const = default;
};

constexpr int hadamard_size = 16;

/// Multiplies a row by diag(signs) H / 4, with the signs of NVFP4's recipe. That matrix is orthogonal, so applying it
/// to both operands of a product leaves the product as it was, but an outlier is spread over all 16 values.
template <class T>
MANTISSA_SHARED void apply_hadamard(T (&values)[hadamard_size]) {
  MANTISSA_UNROLL
  for (int i = 0; i < hadamard_size; ++i) values[i] = values[i] * T("+++-+------+-+--"[i] == '+' ? 0.25 : -0.25);
  MANTISSA_UNROLL
  for (int apart = 1; apart < hadamard_size; apart *= 2) {
    MANTISSA_UNROLL
    for (int i = 0; i < hadamard_size; ++i) {
      if (i & apart) continue;
      const T sum = values[i] + values[i + apart];
      values[i + apart] = values[i] - values[i + apart];
      values[i] = sum;
    }
  }
}

namespace kind {

/// Rounds contiguous matrices x [B, rows, columns]. With a scale s for its block and a factor S for the whole tensor, a
/// value becomes code x s / S, where the code is x S / s rounded to the elements' grid.
///
/// If there is a `step`, it gets 1 / S, and the result is code x s. If there are `scales` [blocks down, blocks across],
/// which only a GPU takes, they get each s, and the result is the codes. The i64 `key` seeds stochastic rounding.
struct Round {
  enum In { x, key /*?*/ };
  enum Out { result, step /*?*/, scales /*?*/ };
  static constexpr Traits traits{.has_free_dtypes = false, .absorbs_input_casts = true};

  Grid elements = {};
  Rounding rounding = Rounding::nearest;
  enum class Overflow : std::uint8_t { saturate, inf, nan } overflow = Overflow::saturate;

  BlockScale rule = BlockScale::none;
  std::int64_t block_rows = 1, block_columns = 1;  ///< no more than a matrix has
  bool is_one_block = false;                       ///< all of x has one scale
  Grid scale_grid = {};
  double least_scale = 0;
  double top_binade = 0;     ///< the power of two at or below the largest element
  double tensor_target = 0;  ///< where S puts the amax of x, or 0 for an S of 1

  /// The axis, 1 or 2, that is first padded with zeros to whole runs of 16, and transformed; or 0.
  int hadamard_axis = 0;
  /// Leaves x S / s unrounded in the result, for the numerics tools.
  bool only_scales = false;

  MANTISSA_SHARED bool has_blocks() const { return rule != BlockScale::none && !is_one_block; }
  MANTISSA_SHARED bool needs_amax() const { return is_one_block || tensor_target > 0; }

  /// S, which is NaN for a tensor with an inf or a NaN, and so makes all of it NaN.
  template <class S>
  MANTISSA_SHARED S factor_for(S amax) const {
    if (tensor_target == 0 || amax == 0) return 1;
    const double factor = tensor_target / amax;
    return static_cast<S>(!(factor > 0) ? NAN : factor < 0x1p-126 ? 0x1p-126 : factor > 0x1p126 ? 0x1p126 : factor);
  }

  /// s, which likewise is NaN for a block that is not finite.
  template <class T>
  MANTISSA_SHARED T scale_for(T amax, T factor) const {
    T scale = leading_power(amax * factor) / top_binade;
    if (rule != BlockScale::floor) {
      const T wanted = amax * factor / elements.largest, gap = scale_grid.gap_at(wanted);
      scale = gap * (rule == BlockScale::nearest ? round(wanted / gap) : -floor(-wanted / gap));
    }
    scale = where(scale < least_scale, least_scale, where(scale > scale_grid.largest, scale_grid.largest, scale));
    return where(amax * 0.0 == 0.0, scale, NAN);
  }

  /// x S / s. A block whose scale has underflowed becomes zeros.
  template <class T>
  MANTISSA_SHARED static T scaled(T value, T factor, T scale) {
    return value * factor / where(scale == 0.0, INFINITY, scale);
  }

  /// The code for a scaled value. `fraction` is a random multiple of 2^-16 in [0, 1).
  template <class T>
  MANTISSA_SHARED T code_for(T value, T fraction) const {
    const double largest = elements.largest;
    T y = value;
    if (overflow == Overflow::saturate) y = where(y > largest, largest, where(y < -largest, -largest, y));
    const T gap = elements.gap_at(y), gaps = y / gap;
    if (rounding == Rounding::nearest) {
      y = gap * round(gaps);
    } else if (rounding == Rounding::stochastic) {
      y = gap * (floor(gaps) + where(gaps - floor(gaps) > fraction + 0x1p-17, 1.0, 0.0));
    } else {
      y = gap * sign(gaps) * floor(abs(gaps));
    }
    if (rule != BlockScale::none) return y;
    y = where(value * 0.0 == 0.0, y, value);
    if (overflow == Overflow::saturate) return y;
    return where(abs(y) > largest, y * (overflow == Overflow::inf ? INFINITY : NAN), y);
  }

  std::string name(const char* /*user*/, Operands /*out*/, Operands /*in*/) const {
    return hadamard_axis > 0 ? "hadamard + round_to_format" : "round_to_format";
  }
  bool operator==(const Round&) const = default;
};

}  // namespace kind
}  // namespace mantissa::detail
