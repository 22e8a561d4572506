#include "formats.h"

#include <cmath>
#include <ostream>

#include "../../tensor/kernels.h"
#include "common.h"
#include "round_to_format.h"

namespace mantissa {

using namespace detail;

namespace {

void check_blocks(const Format& format) {
  const auto [e, m, specials] = format.scale;
  if (format.block == BlockScale::none) {
    if (format.block_shape == BlockShape::run && format.block_size == Format().block_size &&
        format.scale == ScaleFormat() && !format.tensor_scale)
      return;
    fail("Format", "describes blocks, but its `block` is BlockScale::none: choose floor, round_up or nearest");
  }
  if (format.block_size < 1) fail("Format", "the block size must be at least 1, but is ", format.block_size);
  if (e < 2 || e > 8 || m < 0 || m > 23 || (e == 8 && specials != Specials::inf_and_nan)) {
    fail("Format", "a format of ", e, " exponent and ", m,
         " mantissa bits cannot hold a scale: it needs 2 to 8 and 0 to ",
         "23, and with 8 exponent bits Specials::inf_and_nan");
  }
  if (format.tensor_scale && (e == 8 || format.exponent_bits == 8)) {
    fail("Format", "with 8 exponent bits, the ", e == 8 ? "scales" : "elements",
         " already span the range of f32, which leaves no room for a tensor_scale");
  }
}

}  // namespace

Format Format::of(DType dtype) {
  if (!is_floating(dtype) || dtype == DType::f64)
    fail("Format::of", "needs a floating dtype of up to 32 bits, but got ", dtype);
  const FloatFormat bits = format_of(dtype);
  return {bits.exponent_bits, bits.mantissa_bits, bits.has_inf ? Specials::inf_and_nan : Specials::nan_only};
}

FloatInfo finfo(const Format& format) {
  const int e = format.exponent_bits;
  const int m = format.mantissa_bits;
  const bool has_inf = format.specials == Specials::inf_and_nan && e > 0;
  if (e < 0 || e > 8 || m < 0 || m > 23)
    fail("Format", "needs 0 to 8 exponent bits and 0 to 23 mantissa bits, but got ", e, " and ", m);
  if (e == 8 && !has_inf)
    fail("Format", "with 8 exponent bits it needs Specials::inf_and_nan, or f32 could not hold it");
  check_blocks(format);

  const std::int64_t binade = std::int64_t{1} << m;  // the codes that share an exponent
  const std::int64_t top = (binade << e) - 1 - (has_inf ? binade : e > 0 && format.specials == Specials::nan_only);
  if (top == 0) fail("Format", "with ", e, " exponent and ", m, " mantissa bits, no code is left for a value but 0");
  const double eps = power_of_two(-m);
  if (e == 0) return {1 + m, e, m, eps, static_cast<double>(top), -static_cast<double>(top), 1, 1, false};
  const int bias = (1 << (e - 1)) - 1, exponent = static_cast<int>(top / binade);
  const double max = std::ldexp(top % binade + (exponent > 0 ? binade : 0), std::max(exponent, 1) - bias - m);
  return {1 + e + m, e, m, eps, max, -max, power_of_two(1 - bias), power_of_two(1 - bias - m), has_inf};
}

std::string to_string(const Format& format) {
  const std::string elements = format.exponent_bits == 0 ? text("int", format.mantissa_bits + 1)
                                                         : text("e", format.exponent_bits, "m", format.mantissa_bits);
  if (format.block == BlockScale::none)
    return elements + (format.specials == Specials::inf_and_nan || format.exponent_bits == 0 ? "" : "fn");
  const std::int64_t n = format.block_size;
  if (format.block_shape == BlockShape::run && n == 32 && format.scale == ScaleFormat()) return "mx-" + elements;
  const std::string shapes[] = {text("1x", n), text(n, "x", n), "row", "tensor"};
  return elements + " by " + shapes[static_cast<int>(format.block_shape)];
}

std::ostream& operator<<(std::ostream& out, const Format& format) { return out << to_string(format); }

Tensor quantize(const Tensor& x, const Format& format, Rounding rounding, std::int64_t axis) {
  const Array& values = array_of(x, "quantize");
  if (!is_floating(values.dtype())) fail("quantize", "needs a floating tensor, but got ", values);
  const DType dtype = derived_dtype(values.dtype());
  const Array given = dtype == DType::f64 ? convert(values, dtype) : values;
  Tensor y = wrap(round_to_format(given, axis, {format, rounding, compute_type(dtype)}).codes);
  if (Entry* entry = put_on_tape(y, "quantize", {&x})) entry->backward = pass_gradient;
  return y;
}

}  // namespace mantissa
