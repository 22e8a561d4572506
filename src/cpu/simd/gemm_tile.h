// The innermost loop of the matrix product: a tile of the result that stays in registers for a whole pass over the
// depth.
//
// Operands come as "words" of type S. A word is one float or double, or, with `pairs`, two bf16 values that are
// neighbours along the depth, which the AVX-512 BF16 dot product multiplies and adds to a float in one instruction.
#pragma once

#include "../tile_unit.h"
#include "vec.h"

namespace mantissa::detail::cpu::MANTISSA_SIMD {

// Six rows of accumulators, one row of B and one word of A fill the register file: 32 registers, or else 16.
constexpr int tile_rows = 6;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int tile_vectors = 4;
#else
constexpr int tile_vectors = 2;
#endif

template <class S>
constexpr int64_t tile_columns = tile_vectors* lanes<S>;

/// out = add + scale a b. It reads whole vectors. Strides are between rows.
template <class S>
struct Tile {
  int64_t depth;
  const S* a;  // rows of `depth` words, which are `a_step` apart
  int64_t a_stride, a_step;
  const S* b;  // `depth` rows
  int64_t b_stride;
  S scale;
  const S* add;  // or null
  int64_t add_stride;
  S* out;
  int64_t out_stride;
  int64_t spare = 0;  // lanes at the end of each row that are not stored
};

template <bool pairs, class P>
MANTISSA_SHARED P multiply_add(P a, P b, P sum) {
  if constexpr (pairs) {
    // Written as assembly so that this file need not be compiled a second time for CPUs that have the instruction.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  } else {
    return Eigen::internal::pmadd(a, b, sum);
  }
}

template <class S, bool pairs, int rows, int vectors>
void multiply_tile(const Tile<S>& tile) {
  using P = Packet<S>;
  P sums[rows][vectors] = {};
  const S* a = tile.a;
  const S* b = tile.b;
  const int64_t a_stride = tile.a_stride, a_step = tile.a_step, b_stride = tile.b_stride;
#pragma GCC unroll 2
  for (int64_t k = tile.depth; k > 0; --k, a += a_step, b += b_stride) {
    P row[vectors];
    if constexpr (tile_vectors == 2) prefetch(b, 1, 1024);
#pragma GCC unroll 4
    for (int v = 0; v < vectors; ++v) row[v] = load_unaligned<P>(b + v * lanes<S>);
#pragma GCC unroll 6
    for (int r = 0; r < rows; ++r) {
      const P word = Eigen::internal::pset1<P>(load_unaligned<S>(a + r * a_stride));
#pragma GCC unroll 4
      for (int v = 0; v < vectors; ++v) sums[r][v] = multiply_add<pairs>(word, row[v], sums[r][v]);
    }
  }

  const Tile<S> t = tile;
#pragma GCC unroll 6
  for (int r = 0; r < rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < vectors; ++v) {
      sums[r][v] *= t.scale;
      if (t.add) sums[r][v] += load_unaligned<P>(t.add + r * t.add_stride + v * lanes<S>);
      const Vec<S> result(bit_cast<Native<S>>(sums[r][v]));
      S* to = t.out + r * t.out_stride + v * lanes<S>;
      const bool is_partial = t.spare > 0 && v + 1 == vectors;
      is_partial ? result.store_first(to, lanes<S> - t.spare) : result.store(to);
    }
  }
}

/// The function for a tile at the edge of the result, or a full one.
template <class S, bool pairs>
auto tile_function(int64_t rows, int64_t vectors) {
  return [&]<int... i>(std::integer_sequence<int, i...>) {
    static constexpr void (*table[])(const Tile<S>&) = {
        multiply_tile<S, pairs, i / tile_vectors + 1, i % tile_vectors + 1>...};
    return table[(rows - 1) * tile_vectors + vectors - 1];
  }
  (std::make_integer_sequence<int, tile_rows * tile_vectors>());
}

/// The end of a tile whose sums have been made in memory, `stride` apart.
template <class S>
void finish_tile(const Tile<S>& tile, const S* sums, int64_t stride, int64_t rows, int64_t vectors) {
  const Tile<S> t = tile;  // a copy, which the stores below cannot change, stays in registers
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t v = 0; v < vectors; ++v) {
      Vec<S> result = Vec<S>::load(sums + r * stride + v * lanes<S>) * Vec<S>::all(t.scale);
      if (t.add) result = result + Vec<S>::load(t.add + r * t.add_stride + v * lanes<S>);
      S* to = t.out + r * t.out_stride + v * lanes<S>;
      t.spare > 0 && v + 1 == vectors ? result.store_first(to, lanes<S> - t.spare) : result.store(to);
    }
  }
}

// The two kinds of tile, as the product sees them. It packs B in panels of `panel` columns.

template <class T, bool in_pairs>
struct VectorTiles {
  using S = T;
  static constexpr bool pairs = in_pairs;
  static constexpr int64_t height = tile_rows, panel = tile_columns<S>;
  static constexpr int64_t step = 1;  // the depth is padded with zeros to a multiple of this

  MANTISSA_SHARED static void multiply(const Tile<S>& tile, int64_t rows, int64_t vectors) {
    tile_function<S, pairs>(rows, vectors)(tile);
  }
};

/// These read all their rows and columns, even at the edge of the result.
struct MatrixTiles {
  using S = float;
  static constexpr bool pairs = true;
  static constexpr int64_t height = TileUnit::side, panel = TileUnit::side, step = TileUnit::step;

  static void multiply(const Tile<S>& t, int64_t rows, int64_t vectors) {
    alignas(64) S sums[height * panel];
    tile_unit()->multiply(t.a, t.a_stride, t.b, ceil_div(t.depth, step), sums);
    finish_tile(t, sums, panel, rows, vectors);
  }
};

}  // namespace mantissa::detail::cpu::MANTISSA_SIMD
