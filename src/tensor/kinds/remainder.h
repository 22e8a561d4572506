// How an update keeps steps that are too small for a 16-bit weight.
#pragma once

#include "../philox.h"

namespace mantissa::detail {

/// A 16-bit weight of 1 cannot take a step of 1e-4: the sum rounds back to 1. The update's remainder keeps
/// such steps from being lost. Its dtype tells how.
enum class Remainder : std::uint8_t {
  none,
  master,        ///< f32: the whole value, which the weight is a rounding of
  compensation,  ///< bf16: the value minus the weight, as in Kahan's summation
  random_key,  ///< one i64: nothing is kept, but the weight is rounded up or down at random, so it is right on average
};

MANTISSA_HOST Remainder remainder_kind(const Array* remainder) {
  if (!remainder) return Remainder::none;
  const DType dtype = remainder->dtype();
  return dtype == DType::f32    ? Remainder::master
         : dtype == DType::bf16 ? Remainder::compensation
                                : Remainder::random_key;
}

/// What a weight lacks of its value. In bf16, a difference just short of half a gap would round to exactly half, and
/// the sum might then round to the other neighbour and be taken for stale. Such a one is shortened by a bit.
template <class T>
MANTISSA_SHARED T compensation(T value, T weight) {
  const T difference = value - weight;
  const T power = leading_power(difference);
  return where(abs(difference) > power * (2 - 0x1p-7), where(difference < 0.0, -power, power) * (2 - 0x1p-7),
               difference);
}

/// One of the eight 16-bit fractions in [0, 1) that some random bits hold.
MANTISSA_SHARED float random_fraction(RandomBits bits, int which) {
  return static_cast<float>((which < 4 ? bits.word[0] : bits.word[1]) >> which % 4 * 16 & 0xffff) * 0x1p-16F;
}

/// Those for the elements from 8 * `group` on.
MANTISSA_SHARED void random_fractions(std::uint64_t key, std::int64_t group, float* fractions) {
  const RandomBits bits = philox(key, group);
  for (int i = 0; i < 8; ++i) fractions[i] = random_fraction(bits, i);
}

/// One of the two values of `format` around x: the farther from zero with the chance that makes the mean x.
template <class T>
MANTISSA_SHARED T round_stochastically(T x, T fraction, FloatFormat format) {
  const T smallest_normal = power_of_two(format.min_exponent());
  const T power = leading_power(x);
  const T gap = where(power > smallest_normal, power, smallest_normal) * power_of_two(-format.mantissa_bits);
  const T gaps = abs(x) / gap;
  const T size = (floor(gaps) + where(gaps - floor(gaps) > fraction, 1.0, 0.0)) * gap;
  return where(x < 0.0, -size, size);
}

}  // namespace mantissa::detail
