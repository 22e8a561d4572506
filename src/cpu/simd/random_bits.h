// The random bits of philox.h, for a vector of counters at a time.
#pragma once

#include "../../tensor/philox.h"
#include "narrow.h"
#include "stream.h"
#include "vec_math.h"

namespace mantissa::detail::cpu::MANTISSA_SIMD {

using Counters = Bits<double>;

/// The whole product of the low half of each lane and a factor of 32 bits.
MANTISSA_SHARED Counters widening_product(Counters x, std::uint32_t factor) {
#if defined(__AVX512F__)
  return Counters(_mm512_mul_epu32(__m512i(x), _mm512_set1_epi64(factor)));
#elif defined(__AVX2__)
  return Counters(_mm256_mul_epu32(__m256i(x), _mm256_set1_epi64x(factor)));
#else
  return (x & 0xffffffff) * factor;
#endif
}

struct RandomLanes {
  Counters low, high;
};

/// `philox` for the counters from `first` on. Each 32-bit word is in the low half of a lane, and what gathers in the
/// high halves is never read.
MANTISSA_SHARED RandomLanes philox_lanes(std::uint64_t seed, std::uint64_t first) {
  const Counters counters = __builtin_convertvector(Vec<double>::iota().v, Counters) + first;
  Counters x[4] = {counters, counters >> 32, {}, {}};
#pragma GCC unroll 10
  for (std::uint64_t round = 0; round < 10; ++round) {
    const Counters p = widening_product(x[0], 0xD2511F53), q = widening_product(x[2], 0xCD9E8D57);
    x[0] = q >> 32 ^ x[1] ^ (seed + round * 0x9E3779B9);
    x[2] = p >> 32 ^ x[3] ^ ((seed >> 32) + round * 0xBB67AE85);
    x[1] = q;
    x[3] = p;
  }
  return {x[1] << 32 | (x[0] & 0xffffffff), x[3] << 32 | (x[2] & 0xffffffff)};
}

/// The `random_fractions` of up to a block of elements.
class Fractions {
 public:
  void draw(std::uint64_t key, int64_t first, int64_t count) {
    skipped_ = first % 8;
    for (int64_t group = 0; 8 * group < skipped_ + round_up(count, lanes<float>); group += lanes<double>) {
      const RandomLanes bits = philox_lanes(key, first / 8 + group);
      [&]<int... i>(std::integer_sequence<int, i...>) {
        constexpr int width = sizeof...(i);
        store_unaligned(pieces_ + 8 * group, __builtin_shufflevector(bits.low, bits.high, (i / 2 + i % 2 * width)...));
        store_unaligned(pieces_ + 8 * group + 4 * width,
                        __builtin_shufflevector(bits.low, bits.high, ((width + i) / 2 + i % 2 * width)...));
      }
      (std::make_integer_sequence<int, lanes<double>>());
    }
  }

  /// The vector from element `first + i` on.
  template <class S>
  MANTISSA_SHARED Vec<S> at(int64_t i) const {
    const std::uint16_t* from = pieces_ + skipped_ + i;
    if constexpr (is_float<S>) {
      return Vec<S>(__builtin_convertvector(zero_extend<DType::f16>(load_unaligned<Codes<DType::f16>>(from)), Floats)) *
             0x1p-16;
    } else {
      return Vec<S>(__builtin_convertvector(load_unaligned<Native<std::uint16_t, lanes<S>>>(from), Native<S>)) *
             0x1p-16;
    }
  }

 private:
  int64_t skipped_ = 0;
  std::uint16_t pieces_[block + 8 * lanes<double>];
};

}  // namespace mantissa::detail::cpu::MANTISSA_SIMD
