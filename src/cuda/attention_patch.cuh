// The pairs of a query and a key that a warp has in one step: which of them are seen, and which survive dropout.
//
// The tensor cores scatter neighbouring keys over the lanes, but a mask is best read 16 keys at a time, and one call of
// the generator decides on four. So each lane makes the bits for whole runs of 16 keys, and passes them to the others
// through shared memory. A word has 16 bits for the keys that are seen, and above them 16 for those that survive.
#pragma once

#include "../tensor/philox.h"
#include "attention.cuh"

namespace mantissa::detail::cuda::attention {

/// A bit for each of the four bytes that is not zero.
__device__ inline unsigned nonzero_bytes(unsigned word) {
  const unsigned high_bits = (((word & 0x7f7f7f7f) + 0x7f7f7f7f) | word) & 0x80808080;
  return high_bits * 0x00204081 >> 28;  // the product moves bits 7, 15, 23 and 31 to the top four places
}

/// The scores have a row for each query, or for each key if they are `transposed`.
template <class P, bool transposed>
class Patch {
 public:
  static constexpr int queries = transposed ? P::step : P::rows;
  static constexpr int keys = transposed ? P::rows : P::step;

  /// `head` counts those of all batches.
  __device__ Patch(const Problem& p, int head) : p_(p), head_(head) {
    if (!P::is_plain && p.masks.data) mask_ = p.masks.data + p.masks.offset_of(head) * (p.adds_mask ? 4 : 1);
  }

  /// Makes this the patch that starts at the given pair, and says whether any of its pairs is seen. A barrier must lie
  /// between two calls.
  __device__ __forceinline__ bool move_to(int query, int key) {
    query_ = query;
    key_ = key;
    if (query >= p_.queries || !p_.sees(query + queries - 1, key)) return false;
    if constexpr (P::is_plain) return true;

    unsigned any = 0;
#pragma unroll 1
    for (int word = lane(); word < queries * keys / 16; word += warp) {
      const int its_query = query + word % queries;
      const int its_key = key + word / queries * 16;
      const unsigned seen = seen_from(its_query, its_key);
      P::words()[word] = p_.generator && seen != 0 ? seen | survivors_from(its_query, its_key) << 16 : seen;
      any |= seen;
    }
    ever_seen_ |= any;
    __syncwarp();
    return __any_sync(~0U, any != 0) != 0;
  }

  /// The products of the warp's own rows, its first tile, with those of `other`, times the prescale, plus any added
  /// mask.
  __device__ __forceinline__ typename P::Scores scores(typename P::Rectangle other) const {
    typename P::Scores sums;
    sums.add_product(P::own(0), other);
    if (!P::is_plain && p_.prescale != 1) sums.each([&](Place at) { sums[at] *= p_.prescale; });
    if (!P::is_plain && p_.adds_mask) {
      sums.each([&](Place at) {
        const int query = query_ + (transposed ? at.column() : at.row());
        const int key = key_ + (transposed ? at.row() : at.column());
        sums[at] += added(min(query, p_.queries - 1), min(key, p_.keys - 1));
      });
    }
    return sums;
  }

  /// Calls `hide(place)` for this lane's pairs in which the query does not see the key.
  template <class Hide>
  __device__ __forceinline__ void for_unseen(const Hide& hide) const {
    if (!mask_ && p_.sees(query_, key_ + keys - 1)) return;
    P::Scores::each([&](Place at) {
      const int query = query_ + (transposed ? at.column() : at.row());
      const int key = key_ + (transposed ? at.row() : at.column());
      if (P::is_plain ? !p_.sees(query, key) : !bit(at, 0)) hide(at);
    });
  }

  /// Zeroes the values of the pairs that dropout removes.
  __device__ __forceinline__ void drop_out(typename P::Scores& values) const {
    if (P::is_plain || !p_.generator) return;
    values.each([&](Place at) { values[at] = bit(at, 16) ? values[at] : 0; });
  }

  /// Whether the query in `row` has seen a key in any patch so far. The whole warp must ask.
  __device__ __forceinline__ bool has_seen_a_key(int row) const {
    static_assert(queries == warp, "each lane must have made the words of one query");
    if constexpr (P::is_plain) return p_.sees(query_ + row, 0);
    return __shfl_sync(~0U, ever_seen_, row) != 0;
  }

 private:
  __device__ __forceinline__ float added(int query, int key) const {
    return reinterpret_cast<const float*>(mask_)[query * p_.mask_query_stride + key * p_.mask_key_stride];
  }

  /// A pair's bit in the half of its word that starts at `half`. The lane's share of the shift is the same for every
  /// place, so that each word is loaded and shifted only once.
  __device__ __forceinline__ static bool bit(Place at, int half) {
    if constexpr (transposed) {
      return (P::words()[at.m * queries + at.column()] >> lane() / 4 & 1U << (half + at.i / 2 * 8)) != 0;
    } else {
      const unsigned word = P::words()[at.n / 2 * queries + at.row()];
      return (word >> lane() % 4 * 2 & 1U << (half + at.n % 2 * 8 + at.i % 2)) != 0;
    }
  }

  /// Which of the 16 keys from `key` on the query sees.
  __device__ __forceinline__ unsigned seen_from(int query, int key) const {
    const int count = min(16, min(p_.keys, query + p_.reach + 1) - key);
    if (query >= p_.queries || count <= 0) return 0;
    const unsigned in_reach = (1U << count) - 1;
    if (!mask_) return in_reach;
    unsigned seen = 0;
    if (p_.adds_mask) {
#pragma unroll 1
      for (int i = 0; i < count; ++i) seen |= unsigned{added(query, key + i) != -INFINITY} << i;
      return seen;
    }

    const char* first = mask_ + query * p_.mask_query_stride + key * p_.mask_key_stride;
    if (p_.mask_key_stride == 1 && key + 16 <= p_.keys && reinterpret_cast<std::uintptr_t>(first) % 16 == 0) {
      const uint4 bytes = *reinterpret_cast<const uint4*>(first);
      return in_reach & (nonzero_bytes(bytes.x) | nonzero_bytes(bytes.y) << 4 | nonzero_bytes(bytes.z) << 8 |
                         nonzero_bytes(bytes.w) << 12);
    }
#pragma unroll 8
    for (int i = 0; i < count; ++i) seen |= unsigned{first[i * p_.mask_key_stride] != 0} << i;
    return seen;
  }

  /// Which of them survive dropout, in the low 16 bits. They straddle five of the generator's groups, and not four, if
  /// a row of weights does not start a group.
  __device__ __forceinline__ unsigned survivors_from(int query, int key) const {
    const std::uint64_t state[] = {p_.generator[0], p_.generator[1]};
    const int64_t first = (int64_t{head_} * p_.queries + query) * p_.keys + key;
    unsigned kept = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) kept |= survivors(state, (first >> 2) + i, p_.dropout) << 4 * i;
    if (p_.keys % 4 != 0) kept |= survivors(state, (first >> 2) + 4, p_.dropout) << 16;
    return kept >> (first & 3);
  }

  const Problem& p_;
  int head_;
  const char* mask_ = nullptr;
  int query_ = 0, key_ = 0;
  unsigned ever_seen_ = 0;
};

}  // namespace mantissa::detail::cuda::attention
