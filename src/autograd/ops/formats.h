// Floating-point formats that no dtype has. Their values are kept in f32.
#pragma once

#include "../../tensor/rounding.h"
#include "../tensor.h"

namespace mantissa {

/// Which codes of a format are not numbers.
enum class Specials : std::uint8_t {
  inf_and_nan,  ///< the top exponent, as in IEEE 754
  nan_only,     ///< one code of each sign, as in FP8's E4M3; overflow gives NaN
  none,         ///< as in FP4 and FP6; overflow saturates
};

/// Which values share a scale. Blocks lie along the axis that a product sums over, and the last may be short.
enum class BlockShape : std::uint8_t {
  run,     ///< 1 x n: each `block_size` values along that axis
  square,  ///< n x n, so that a matrix and its transpose round alike
  row,     ///< all values along that axis
  tensor,
};

/// The format of the blocks' scales, which have no sign. With no mantissa they are the powers of two from 2^-bias to
/// 2^bias, as in E8M0. A scale beyond its format saturates.
struct ScaleFormat {
  int exponent_bits = 8;  ///< 2 to 8
  int mantissa_bits = 0;  ///< 0 to 23
  Specials specials = Specials::inf_and_nan;

  friend bool operator==(const ScaleFormat&, const ScaleFormat&) = default;
};

/// A binary floating-point format with subnormals: `{5, 10}` is f16.
struct Format {
  int exponent_bits = 8;   ///< 1 to 8; or 0 for the integers of a sign and `mantissa_bits`, which saturate
  int mantissa_bits = 23;  ///< 0 to 23, without the leading 1
  Specials specials = Specials::inf_and_nan;
  bool saturate = false;  ///< a finite value that is too large becomes the largest one
  BlockScale block = BlockScale::none;
  BlockShape block_shape = BlockShape::run;
  std::int64_t block_size = 32;
  ScaleFormat scale = {};
  bool tensor_scale = false;  ///< a second, f32 scale for the whole tensor brings those of the blocks into range

  /// The format of a floating dtype of up to 32 bits.
  static Format of(DType dtype);
  /// The microscaling formats, with elements of E4M3 and of E2M1.
  static Format mxfp8(BlockScale rule = BlockScale::floor) { return {4, 3, Specials::nan_only, true, rule}; }
  static Format mxfp4(BlockScale rule = BlockScale::floor) { return {2, 1, Specials::none, true, rule}; }
  /// E2M1 in blocks of 16, with scales of E4M3 and one for the tensor.
  static Format nvfp4(BlockShape shape = BlockShape::run) {
    return {2, 1, Specials::none, true, BlockScale::nearest, shape, 16, {4, 3, Specials::nan_only}, true};
  }
  /// E4M3 in blocks of 128, with powers of two as their scales.
  static Format fp8_block(BlockShape shape = BlockShape::run) {
    return {4, 3, Specials::nan_only, true, BlockScale::round_up, shape, 128};
  }
  /// The integers from -(2^(bits - 1) - 1) to 2^(bits - 1) - 1, with an f32 scale for each block.
  static Format integer(int bits, BlockShape shape = BlockShape::row, std::int64_t block_size = 32) {
    return {0, bits - 1, Specials::none, true, BlockScale::nearest, shape, block_size, {8, 23}};
  }

  friend bool operator==(const Format&, const Format&) = default;
};

/// The limits of a format, or of the elements of its blocks.
FloatInfo finfo(const Format& format);

/// Such as "e5m2", "e4m3fn", "mx-e2m1" or "int8 by row".
std::string to_string(const Format& format);
std::ostream& operator<<(std::ostream& out, const Format& format);

/// `x` rounded to the values of `format`, as f32, or as f64 if it is that. Blocks run along `axis`, and squares
/// also along the axes after it, or for the last axis along the one before. inf and NaN never become finite. The
/// gradient passes straight through.
Tensor quantize(const Tensor& x, const Format& format, Rounding rounding = Rounding::nearest, std::int64_t axis = -1);

}  // namespace mantissa
