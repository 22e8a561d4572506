// A pack of Adam's moments as floats, where they are kept in bf16 or in 8 bits (see tensor/kinds/moments.h). In 8 bits,
// the packs of a warp make one block with its scales.
#pragma once

#include "number.cuh"
#include "vectors.cuh"

namespace mantissa::detail::cuda {

static_assert(moment_block == warp * Floats::size);

struct NarrowMoments {
  char *firsts, *seconds;
  float* scales;  // null for bf16

  /// A pack that starts at or after `end` is zeros.
  __device__ void load(int64_t start, int64_t end, Floats& first, Floats& second) const {
    first = second = splat(0.0F);
    if (start >= end) return;
    first = load_pack<float>(Flat{firsts, scales ? DType::f8e4m3 : DType::bf16}, start, end);
    if (!scales) second = load_pack<float>(Flat{seconds, DType::bf16}, start, end);
    if (!scales) return;
    const float* amaxes = scales + start / moment_block * 2;
#pragma unroll
    for (int i = 0; i < Floats::size; ++i) {
      if (start + i >= end) continue;
      first.at[i] = MeanCode::value(N::of(first.at[i]), N::of(amaxes[0])).v;
      second.at[i] = bit_cast<float>(SquareCode::share<int>(codes()[start + i])) * amaxes[1];
    }
  }

  /// All threads of a warp must call it.
  __device__ void store(int64_t start, int64_t end, Floats first, Floats second, double step) const {
    Floats fractions[2];
    for (int m = 0; m < 2; ++m) random_fractions(moment_key(step, m), start / 8, fractions[m].at);
    if (!scales)
      return store_bf16(firsts, start, end, first, fractions[0]), store_bf16(seconds, start, end, second, fractions[1]);

    const float amaxes[2] = {amax_of(first, end - start), amax_of(second, end - start)};
    if (start >= end) return;
#pragma unroll
    for (int i = 0; i < Floats::size; ++i) {
      first.at[i] = MeanCode::of(N::of(first.at[i]), N::of(amaxes[0]), N::of(fractions[0].at[i])).v;
      const int share = bit_cast<int>(amaxes[1] > 0 ? second.at[i] / amaxes[1] : 0.0F);
      if (start + i < end) codes()[start + i] = SquareCode::of(share, static_cast<int>(fractions[1].at[i] * 0x1p20F));
    }
    store_pack(Flat{firsts, DType::f8e4m3}, start, end, first);
    for (int m = 0; m < 2 && start % moment_block == 0; ++m) scales[start / moment_block * 2 + m] = amaxes[m];
  }

 private:
  using N = Num<float>;

  __device__ std::uint8_t* codes() const { return reinterpret_cast<std::uint8_t*>(seconds); }

  __device__ static void store_bf16(char* to, int64_t start, int64_t end, Floats values, const Floats& fractions) {
#pragma unroll
    for (int i = 0; i < Floats::size; ++i)
      values.at[i] = round_stochastically(N::of(values.at[i]), N::of(fractions.at[i]), format_of(DType::bf16)).v;
    if (start < end) store_pack(Flat{to, DType::bf16}, start, end, values);
  }

  /// Of the first `count` values of each thread of the warp. As integers, the bits of a NaN are the largest.
  __device__ static float amax_of(const Floats& values, int64_t count) {
    auto larger = [](int a, int b) { return a > b ? a : b; };
    int bits = 0;
#pragma unroll
    for (int i = 0; i < Floats::size; ++i)
      bits = i < count ? larger(bits, bit_cast<int>(values.at[i]) & 0x7fffffff) : bits;
    return bit_cast<float>(reduce_warp(bits, larger));
  }
};

}  // namespace mantissa::detail::cuda
