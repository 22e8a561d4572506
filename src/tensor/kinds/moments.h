// How Adam keeps its moments in fewer bits. Each step changes a moment by less than the gap between its neighbours, so
// rounded to nearest it would never move. It is rounded at random instead, which is right on average.
#pragma once

#include "remainder.h"

namespace mantissa::detail {

/// In 8 bits, each run of this many values has two f32 scales: the amaxes of its two moments.
constexpr std::int64_t moment_block = 256;

/// The random bits depend on the step alone, so a resumed run, and every rank, rounds alike.
MANTISSA_SHARED std::uint64_t moment_key(double step, int which) {
  return 2 * static_cast<std::uint64_t>(step) + which;
}

/// The mean is kept as E4M3 codes, with its amax at 448.
struct MeanCode {
  template <class T>
  MANTISSA_SHARED static T of(T mean, T amax, T fraction) {
    return round_stochastically(mean / where(amax > 0.0, amax, 1.0) * 448.0, fraction, format_of(DType::f8e4m3));
  }
  template <class T>
  MANTISSA_SHARED static T value(const T& code, const T& amax) {
    return code * (amax * (1.0 / 448));
  }
};

/// The mean square needs twice the range and no sign, so its codes have 5 exponent and 3 mantissa bits, and 255 is the
/// amax. No code is zero, since the update divides by it: 0 stands for 2^-32 x 9 / 8.
struct SquareCode {
  static constexpr int dropped_bits = 20;
  static constexpr std::int32_t least = (127 << 3) - 255;  ///< the f32 bits of code 0, without those that are dropped

  /// From the bits of the share of the amax, and a random fraction times 2^20. I is one integer, or a vector of them.
  template <class I>
  MANTISSA_SHARED static I of(I share, I noise) {
    const I code = ((share + noise) >> dropped_bits) - least;
    return code & ~(code >> 31);
  }
  template <class I>
  MANTISSA_SHARED static I share(I code) {
    return (code + least) << dropped_bits;
  }
};

}  // namespace mantissa::detail
