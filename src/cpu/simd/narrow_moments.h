#pragma once

#include "random_bits.h"
#include "row_math.h"

namespace mantissa::detail::cpu::MANTISSA_SIMD {

/// A block of Adam's moments as floats, where they are kept in bf16 or in 8 bits (see tensor/kinds/moments.h).
class NarrowMoments {
 public:
  static bool are_in(Operands state) {
    return state[Update::second_moment] && size_of(state[Update::second_moment]->dtype()) < 4;
  }

  explicit NarrowMoments(Operands state)
      : streams_{Stream(*state[Update::first_moment]), Stream(*state[Update::second_moment])},
        scales_(state[Update::moment_scales] ? state[Update::moment_scales]->data<float>() : nullptr),
        step_(*state[Update::step_count]->data<double>()) {}

  void load(int64_t start, int64_t n, float* const moments[2]) const {
    for (int m = 0; m < 2; ++m) streams_[m].load<float>(start, n, moments[m], 0);
    if (!scales_) return;
    auto amax = [&](int64_t i, int m) { return V::all(scales_[(start + i) / moment_block * 2 + m]); };
    fill_row(moments[0], n, [&](int64_t i) { return MeanCode::value(V::load(moments[0] + i), amax(i, 0)); });
    fill_row(moments[1], n, [&](int64_t i) {
      return V(Floats(SquareCode::share(__builtin_convertvector(V::load(moments[1] + i).v, Words)))) * amax(i, 1);
    });
  }

  void store(int64_t start, int64_t n, float* const moments[2]) const {
    for (int m = 0; m < 2; ++m) {
      Fractions fractions;
      fractions.draw(moment_key(step_, m), start, n);
      float* const values = moments[m];
      for (int64_t first = 0; scales_ && first < n; first += moment_block)
        scales_[(start + first) / moment_block * 2 + m] =
            encode(m, values, first, smaller(n, first + moment_block), fractions);
      if (!scales_) {
        fill_row(values, n, [&](int64_t i) {
          return round_stochastically(V::load(values + i), fractions.at<float>(i), format_of(DType::bf16));
        });
      }
      streams_[m].store<float>(start, n, values);
    }
  }

 private:
  using Update = kind::Update;
  using V = Vec<float>;

  /// Turns the values [first, end) of moment `m` into codes, and returns their amax.
  static float encode(int m, float* values, int64_t first, int64_t end, const Fractions& fractions) {
    for (int64_t i = end; i % lanes<float> != 0; ++i) values[i] = 0;
    V lanes_amax = 0.0;
    for (int64_t i = first; i < end; i += lanes<float>) lanes_amax = with_magnitude(lanes_amax, V::load(values + i));
    const V amax = V::all(largest_lane(lanes_amax));
    for (int64_t i = first; i < end; i += lanes<float>) {
      const V value = V::load(values + i), fraction = fractions.at<float>(i);
      if (m == 0) {
        MeanCode::of(value, amax, fraction).store(values + i);
      } else {
        const Words noise = __builtin_convertvector((fraction * 0x1p20).v, Words);
        const Words code = SquareCode::of(Words(where(amax > 0.0, value / amax, 0.0).v), noise);
        V(__builtin_convertvector(code, Floats)).store(values + i);
      }
    }
    return amax.v[0];
  }

  Stream streams_[2];
  float* scales_;
  double step_;
};

}  // namespace mantissa::detail::cpu::MANTISSA_SIMD
