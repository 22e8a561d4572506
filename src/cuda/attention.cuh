// Fused attention on the tensor cores: what its kernels share. No score ever reaches memory. Each warp owns a few rows
// of one side, queries or keys, and the block streams the other side past them through shared memory, a step at a time.
// Forward keeps two numbers for each query, from which backward makes the weights again.
#pragma once

#include "../tensor/layout.h"
#include "tensor_core.cuh"

namespace mantissa::detail::cuda::attention {

using tensor_core::lane, tensor_core::Place, tensor_core::row_of, tensor_core::Sums, tensor_core::Tile;

/// An array [batches, heads, length, width] whose rows are dense, and aligned to 16 bytes.
struct Heads {
  void* data;
  int64_t batch_stride, head_stride, row_stride;
  bool is_f32;  // only a result may be; all else has the operands' 16-bit type

  template <class T>
  __device__ T* at(int batch, int head, int row) const {
    return static_cast<T*>(data) + batch * batch_stride + head * head_stride + row * row_stride;
  }
};

/// What forward keeps of a query. The two are apart because a top score of -1e9 would swallow the logarithm.
struct alignas(8) Statistics {
  float top;        // its highest score
  float log_total;  // log2 of the sum of its exponentials; inf if it sees no key, which makes every weight 0
};

struct Problem {
  Heads q, k, v, y, dy, dq, dk, dv;
  Statistics* statistics;  // [batches, heads, queries]; null if no backward will follow
  bool is_f16;             // or else bf16
  int batches, heads;
  int group;   // so many heads of queries share one of k and v
  int summed;  // so many, a divisor of the group, add up to one head of dk and dv
  int queries, keys;
  int depth, width;  // of q and k, and of v; both are multiples of 8
  int reach;         // query i sees keys up to i + reach, which is `keys` unless it is causal

  // A weight is proportional to 2^((q . k prescale + mask) scale2). The softmax needs the last factor to be positive
  // and of a moderate size. Such a scale costs nothing. Any other, and one before an added mask, is the prescale.
  float scale, prescale, scale2;

  Layout masks;  // where each head's mask starts; it has no data if there is no mask
  int64_t mask_query_stride, mask_key_stride;
  bool adds_mask;                  // it is f32, and not boolean
  const std::uint64_t* generator;  // null with no dropout
  double dropout;
  float gain;  // of the weights that survive dropout

  __device__ bool sees(int query, int key) const { return key < keys && key <= query + reach; }
  bool is_plain() const { return !masks.data && !generator && prescale == 1; }
};

void fused_forward(Context& gpu, const Problem& problem);
void fused_backward(Context& gpu, const Problem& problem);

/// The general path, for every dtype and size.
void run_in_blocks(Context& gpu, const kind::Attention& op, const Call& call);

/// A block has at least so many threads, and these fetch what it streams.
constexpr int least_threads = 4 * warp;
/// With 255 registers each, a multiprocessor holds so many threads: two blocks of the least size, or one larger one.
constexpr int most_threads = 8 * warp;

/// One form of a kernel. Heads are padded to `Width`. A warp owns `Rows` rows of `Owned` arrays, and meets `Step` rows
/// of two arrays of the other side at a time, with `Extra` more bytes for each. A `Plain` kernel has no code for masks,
/// dropout or a prescale.
template <class T, bool Plain, int Width, int Rows, int Step, int Owned, int Extra = 0>
struct Plan {
  using Element = T;
  using Rectangle = Tile<T, Width>;
  using Scores = Sums<Rows, Step>;
  using Result = Sums<Rows, Width>;
  static constexpr bool is_plain = Plain;
  static constexpr int width = Width, rows = Rows, step = Step;
  static constexpr int own_rows = Rows / 8;  // of each lane

  // Shared memory has two stages for the streamed side, so that one fills while the other is used. Then comes each
  // warp's part: its own rows, and a word for every 16 pairs of a query and a key (see attention_patch.cuh).
  static constexpr int stage_bytes = Step * (2 * Rectangle::row_bytes + Extra);
  static constexpr int warp_bytes = Owned * Rows * Rectangle::row_bytes + (Plain ? 0 : Rows * Step / 16 * 4);

  /// The stage for the step that starts at `row`.
  __device__ static Rectangle stage(int row) { return at_byte(row / Step % 2 * stage_bytes); }
  __device__ static Rectangle own(int array) {
    return at_byte(2 * stage_bytes + threadIdx.x / warp * warp_bytes).from_row(array * Rows);
  }
  __device__ static unsigned* words() { return reinterpret_cast<unsigned*>(own(Owned).data); }

  /// The rows that a block owns, and where this warp's start among them.
  __device__ static int block_rows() { return blockDim.x / warp * Rows; }
  __device__ static int warp_offset() { return threadIdx.x / warp * Rows; }

  /// Launches a block for each of `heads` and each run of rows of `length`. Where shared memory has no room for two
  /// blocks, as on capabilities 8.6 and 8.9, one block gets more warps. A warp's arithmetic stays the same.
  template <class Arguments>
  static void launch(Context& gpu, void (*kernel)(Arguments), int64_t heads, int length, const Arguments& arguments) {
    constexpr int reserved = 1024;  // by the driver, for each block
    const int limit = static_cast<int>(gpu.shared_memory_limit());
    int warps = least_threads / warp;
    if (2 * (2 * stage_bytes + warps * warp_bytes) + reserved > limit)
      warps = smaller(most_threads / warp, (limit - 2 * stage_bytes) / warp_bytes);
    launch_grid(gpu, kernel, heads * ceil_div(length, warps * Rows), warps * warp, arguments,
                2 * stage_bytes + warps * warp_bytes);
  }

 private:
  __device__ static Rectangle at_byte(int offset) { return {reinterpret_cast<T*>(shared_memory<char>() + offset)}; }
};

/// Calls `use.operator()<T, plain, padded width>()` with the constants that fit the problem.
template <class Use>
void with_constants(const Problem& p, const Use& use) {
  auto with_width = [&]<class T, bool plain>() {
    p.depth <= 64 && p.width <= 64 ? use.template operator()<T, plain, 64>() : use.template operator()<T, plain, 128>();
  };
  auto with_options = [&]<class T>() {
    p.is_plain() ? with_width.template operator()<T, true>() : with_width.template operator()<T, false>();
  };
  p.is_f16 ? with_options.template operator()<__half>() : with_options.template operator()<__nv_bfloat16>();
}

/// The rows of one head that a warp owns.
template <class P>
struct OwnRows {
  using T = typename P::Element;
  int batch, head, first, length;

  /// Starts to copy them to the warp's tile number `array`.
  __device__ __forceinline__ void fetch(int array, const Heads& from, int columns) const {
    P::own(array).template fetch<P::rows, warp>(from.at<T>(batch, head, first), from.row_stride, length - first,
                                                columns);
  }

  /// Writes a result. This overwrites the warp's tile number `array`.
  __device__ __forceinline__ void store(int array, typename P::Result& sums, const Heads& to, int columns) const {
    auto rows_from = [&](auto* corner) {
      return [=, stride = to.row_stride](int row) { return corner + row * stride; };
    };
    if (to.is_f32) return sums.store(rows_from(to.at<float>(batch, head, first)), length - first, columns);
    sums.store(rows_from(to.at<T>(batch, head, first)), length - first, columns, P::own(array));
  }
};

/// A block that owns queries, and its walk over the keys that they see.
template <class P>
class QueryBlock {
 public:
  using T = typename P::Element;

  // Under a causal mask the last queries see the most keys, so their blocks start first.
  __device__ explicit QueryBlock(const Problem& p) : p_(p) {
    const unsigned all_heads = p.batches * p.heads;
    const int first = (gridDim.x - 1 - blockIdx.x) / all_heads * P::block_rows();
    index = blockIdx.x % all_heads;
    own = {index / p.heads, index % p.heads, first + P::warp_offset(), p.queries};
    end_ = min(p.keys, min(p.queries, first + P::block_rows()) + p.reach);
  }

  /// Starts to copy the step of k and v from `key` on, and closes the group of copies.
  __device__ __forceinline__ void fetch_keys(int key) const {
    if (key < end_ && threadIdx.x < least_threads) {
      auto fetch = [&](typename P::Rectangle tile, const Heads& from, int columns) {
        tile.template fetch<P::step, least_threads>(from.at<T>(own.batch, own.head / p_.group, key), from.row_stride,
                                                    p_.keys - key, columns);
      };
      fetch(P::stage(key), p_.k, p_.depth);
      fetch(P::stage(key).from_row(P::step), p_.v, p_.width);
    }
    commit_copies();
  }

  /// Calls `meet(key, k, v)` for each step, while the next one is on its way. The first must have been fetched.
  template <class Meet>
  __device__ __forceinline__ void walk(const Meet& meet) const {
    for (int key = 0; key < end_; key += P::step) {
      await_copies<0>();
      __syncthreads();  // now this step has landed for all, and nobody still reads the other stage
      fetch_keys(key + P::step);
      meet(key, P::stage(key), P::stage(key).from_row(P::step));
    }
    await_copies<0>();
    __syncthreads();
  }

  int index;  // of its head, among those of all batches
  OwnRows<P> own;

 private:
  const Problem& p_;
  int end_;
};

}  // namespace mantissa::detail::cuda::attention
