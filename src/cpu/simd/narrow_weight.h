#pragma once

#include "random_bits.h"
#include "row_math.h"

namespace mantissa::detail::cpu::MANTISSA_SIMD {

/// A block of a narrow weight as precise floats, for which see `Remainder`.
class NarrowWeight {
 public:
  NarrowWeight(const Array& weight, const Array& remainder)
      : weight_(weight), remainder_(remainder), kind_(remainder_kind(&remainder)) {}

  void load(int64_t start, int64_t n, float* values) const {
    weight_.load<float>(start, n, values, 0);
    if (kind_ == Remainder::random_key) return;
    Buffer<float> precise;
    Buffer<float> rounded;
    remainder_.load<float>(start, n, precise, 0);
    if (kind_ == Remainder::compensation)
      fill_row(precise.values, n, [&](int64_t i) { return V::load(values + i) + V::load(precise + i); });
    // A remainder counts only while it still rounds to its weight. Where it does not, someone has written the weight.
    round_run<float>(weight_.dtype, n, precise, rounded);
    fill_row(values, n, [&](int64_t i) {
      return where(V::load(rounded + i) == V::load(values + i), V::load(precise + i), V::load(values + i));
    });
  }

  void store(int64_t start, int64_t n, float* values) const {
    Buffer<float> other;
    if (kind_ == Remainder::random_key) {
      Fractions fractions;
      fractions.draw(remainder_.get<int64_t>(0), start, n);
      const FloatFormat format = format_of(weight_.dtype);
      fill_row(values, n,
               [&](int64_t i) { return round_stochastically(V::load(values + i), fractions.at<float>(i), format); });
    } else if (kind_ == Remainder::compensation) {
      round_run<float>(weight_.dtype, n, values, other);
      fill_row(other.values, n, [&](int64_t i) { return compensation(V::load(values + i), V::load(other + i)); });
      remainder_.store<float>(start, n, other);
    } else {
      remainder_.store(start, n, values);
    }
    weight_.store(start, n, values);
  }

 private:
  using V = Vec<float>;

  Stream weight_;
  Stream remainder_;
  Remainder kind_;
};

}  // namespace mantissa::detail::cpu::MANTISSA_SIMD
