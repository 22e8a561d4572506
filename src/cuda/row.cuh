// What kernels with a block for each row share. A row is read once for each pass, and after the first it comes from the
// cache.
#pragma once

#include "number.cuh"
#include "pack.cuh"

namespace mantissa::detail::cuda {

/// One row, and the passes that a block makes over it. `value(k, a, b)` gets an element's place and its first two
/// inputs.
template <class S, int inputs>
struct Row {
  using N = Num<S>;
  const Layout &left, &right, &out;
  int64_t n, start;

  template <class Value, class Use>
  __device__ __forceinline__ void for_each_pack(const Value& value, const Use& use) const {
    for (int64_t k = threadIdx.x * Pack<S>::size; k < n; k += blockDim.x * Pack<S>::size) {
      Pack<S> first = load_pack<S>(left, start + k, start + n);
      const Pack<S> second = inputs > 1 ? load_pack<S>(right, start + k, start + n) : first;
#pragma unroll
      for (int i = 0; i < Pack<S>::size; ++i)
        first.at[i] = k + i < n ? value(k + i, N::of(first.at[i]), N::of(second.at[i])).v : 0;
      use(k, first);
    }
  }

  template <class Value>
  __device__ __forceinline__ N sum(const Value& value) const {
    S total = 0;
    for_each_pack(value, [&](int64_t, const Pack<S>& terms) {
      S few = 0;
#pragma unroll
      for (int i = 0; i < Pack<S>::size; ++i) few += terms.at[i];
      total += few;
    });
    return N::of(reduce_block(total, [](S a, S b) { return a + b; }));
  }

  /// It may miss a NaN, which the sum of the exponentials does not.
  template <class Value>
  __device__ __forceinline__ N largest(const Value& value) const {
    S top = -INFINITY;
    for_each_pack(value, [&](int64_t k, const Pack<S>& x) {
#pragma unroll
      for (int i = 0; i < Pack<S>::size; ++i) top = k + i < n && x.at[i] > top ? x.at[i] : top;
    });
    return N::of(reduce_block(top, [](S a, S b) { return a > b ? a : b; }));
  }

  template <class Value>
  __device__ __forceinline__ void write(const Value& value) const {
    for_each_pack(value, [&](int64_t k, const Pack<S>& y) { store_pack(out, start + k, start + n, y); });
  }
};

/// The block for rows of `n`.
inline int block_for_row(int64_t n) { return block_for(ceil_div<int64_t>(n, 8)); }

}  // namespace mantissa::detail::cuda
