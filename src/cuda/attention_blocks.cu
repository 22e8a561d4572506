// Attention for every dtype and size. cuBLASLt makes the products, and between them one kernel scales, masks, takes the
// softmax and drops out, by the formulas of cpu/simd/attention.cpp. The weights exist for one block of queries at a
// time, so memory is linear in the length, and a causal block stops at its last query's key.
#include "../tensor/kernels.h"
#include "../tensor/philox.h"
#include "attention.cuh"

namespace mantissa::detail::cuda::attention {
namespace {

constexpr int64_t block_queries = 256;

/// The dense scores [heads, count, reached] of the queries from `first` on, with the keys that any of them can see.
template <class S>
struct ScoreBlock {
  S* scores;     // become the weights, after dropout
  S* gradients;  // null in forward: the gradient of the weights, which becomes that of the scores
  int64_t heads, first, count, reached;
  int64_t queries, keys;  // of a whole head
  S scale, gain;
  int64_t reach;  // query i sees keys up to i + reach
  bool adds_mask;
  Layout mask_rows;  // where each query's row of the mask starts; it has no data if there is no mask
  int64_t mask_stride;
  const std::uint64_t* generator;  // null with no dropout
  double dropout;
};

/// A block of threads takes one query at a time. In every pass a thread has the same keys.
template <class S>
__global__ void __launch_bounds__(full_block) weigh(MANTISSA_ARGUMENT ScoreBlock<S> b) {
  auto add = [](S x, S y) { return x + y; };
  auto for_each_key = [&](const auto& visit) {
    for (int64_t key = threadIdx.x; key < b.reached; key += blockDim.x) visit(key);
  };
  for (int64_t row = blockIdx.x; row < b.heads * b.count; row += gridDim.x) {
    const int64_t head = quotient(row, b.count);
    const int64_t query = b.first + row - head * b.count;
    const int64_t whole_row = head * b.queries + query;
    const int64_t mask_row = b.mask_rows.data ? b.mask_rows.offset_of(whole_row) : 0;
    auto added = [&](int64_t key) -> S {
      const int64_t at = mask_row + key * b.mask_stride;
      if (b.adds_mask) return reinterpret_cast<const S*>(b.mask_rows.data)[at];
      return !b.mask_rows.data || b.mask_rows.data[at] != 0 ? 0 : -INFINITY;
    };
    auto sees = [&](int64_t key) { return key <= query + b.reach && added(key) != -INFINITY; };
    auto gain = [&](int64_t key) -> S {
      const int64_t at = whole_row * b.keys + key;
      return !b.generator || (survivors(b.generator, at / 4, b.dropout) >> at % 4 & 1) != 0 ? b.gain : 0;
    };
    S* w = b.scores + row * b.reached;

    S top = -INFINITY;  // it may miss a NaN, which the total does not
    for_each_key([&](int64_t key) {
      w[key] = w[key] * b.scale + added(key);
      top = sees(key) && w[key] > top ? w[key] : top;
    });
    top = reduce_block(top, [](S x, S y) { return x > y ? x : y; });
    S total = 0;
    for_each_key([&](int64_t key) { total += w[key] = sees(key) ? std::exp(w[key] - top) : 0; });
    total = reduce_block(total, add);
    auto weight = [&](int64_t key) { return w[key] == 0 ? 0 : w[key] / total; };
    if (!b.gradients) {
      for_each_key([&](int64_t key) { w[key] = weight(key) * gain(key); });
      continue;
    }

    // A key that is not seen has no say, whatever its value.
    auto weighted = [](S by, S value) { return by == 0 ? 0 : by * value; };
    S* ds = b.gradients + row * b.reached;
    S mean = 0;
    for_each_key([&](int64_t key) { mean += weighted(weight(key), ds[key] *= gain(key)); });
    mean = reduce_block(mean, add);
    for_each_key([&](int64_t key) {
      const S before_dropout = weight(key);
      ds[key] = weighted(before_dropout, ds[key] - mean) * b.scale;
      w[key] = before_dropout * gain(key);
    });
  }
}

/// One call. Its products are batched over sets of heads that share keys, with the queries of a set as the rows of one
/// matrix. So the product that makes dk or dv also sums over the set.
class Blocks {
 public:
  Blocks(Context& gpu, const kind::Attention& op, const Call& call) : gpu_(gpu), op_(op), call_(call) {}

  void forward() const {
    const Array k = for_each_set(*call_.in[op_.k]);
    const Array v = wide(for_each_set(*call_.in[op_.v]));
    for (int64_t first = 0; first < queries_; first += block_queries) {
      const Array w = times(block_of(q_, first), in_reach(k, first).transposed(1, 2));
      make_weights(first, w, nullptr);
      store_block(*call_.out[op_.y], first, times(w, in_reach(v, first)));
    }
  }

  void backward() const {
    const Array k = for_each_set(*call_.in[op_.k]);
    const Array v = for_each_set(*call_.in[op_.v]);
    const Array wide_k = wide(k);
    Array dk, dv;
    // The last block reaches the most keys, so the sums start with it.
    for (int64_t first = (queries_ - 1) / block_queries * block_queries; first >= 0; first -= block_queries) {
      const Array q = block_of(q_, first);
      const Array dy = block_of(*call_.in[op_.grad], first);
      const Array w = times(q, in_reach(k, first).transposed(1, 2));
      const Array ds = times(dy, in_reach(v, first).transposed(1, 2));
      make_weights(first, w, &ds);
      store_block(*call_.out[op_.dq], first, times(ds, in_reach(wide_k, first)));
      add_to(dk, times(ds.transposed(1, 2), wide(q)));
      add_to(dv, times(w.transposed(1, 2), wide(dy)));
    }
    store_for_keys(*call_.out[op_.dk], dk);
    store_for_keys(*call_.out[op_.dv], dv);
  }

 private:
  /// The weights are never rounded to 16 bits here, so the products that read them run in the compute type.
  Array wide(const Array& x) const { return convert(x, call_.compute); }
  Array times(const Array& a, const Array& b) const { return multiply(a, b, nullptr, call_.compute, op_.products); }

  int64_t count_from(int64_t first) const { return std::min(block_queries, queries_ - first); }
  Array rows_from(const Array& x, int64_t first) const { return x.sliced(x.rank() - 2, first, count_from(first)); }

  /// A block of queries, or of their gradients, as [sets, rows, width].
  Array block_of(const Array& x, int64_t first) const {
    return rows_from(x, first).reshaped({sets_, heads_ / sets_ * count_from(first), x.shape()[-1]});
  }
  void store_block(const Array& result, int64_t first, const Array& block) const {
    const Array rows = rows_from(result, first);
    copy_into(rows, block.reshaped(rows.shape()));
  }

  /// k or v as [sets, keys, width].
  Array for_each_set(const Array& x) const {
    const int64_t own = op_.heads_of(x);
    const int64_t width = x.shape()[-1];
    return x.reshaped({own, 1, keys_, width})
        .expanded({own, sets_ / own, keys_, width})
        .reshaped({sets_, keys_, width});
  }
  Array in_reach(const Array& x, int64_t first) const {
    return x.sliced(1, 0, std::max<int64_t>(op_.keys_in_reach(first + count_from(first) - 1, keys_), 1));
  }

  void add_to(Array& sum, const Array& term) const {
    if (!sum.defined()) return void(sum = term);
    const Array part = sum.sliced(1, 0, term.shape()[1]);
    map_into(part, MapOp::add, 0, call_.compute, {.arrays = {&part, &term}});
  }
  /// The keys that no query reaches get zeros.
  void store_for_keys(const Array& result, const Array& sum) const {
    const int64_t reached = sum.shape()[1];
    const Array part = result.sliced(result.rank() - 2, 0, reached);
    copy_into(part, sum.reshaped(part.shape()));
    if (reached < keys_) fill(result.sliced(result.rank() - 2, reached, keys_ - reached), 0);
  }

  void make_weights(int64_t first, const Array& scores, const Array* gradients) const {
    const Array* mask = call_.in[op_.mask];
    with_float_type(call_.compute, [&](auto type) {
      using S = decltype(type);
      const ScoreBlock<S> b{.scores = scores.data<S>(),
                            .gradients = data_if<S>(gradients),
                            .heads = heads_,
                            .first = first,
                            .count = count_from(first),
                            .reached = scores.shape()[2],
                            .queries = queries_,
                            .keys = keys_,
                            .scale = static_cast<S>(op_.scale),
                            .gain = static_cast<S>(survivor_gain(op_.dropout)),
                            .reach = op_.causal ? op_.shift : keys_,
                            .adds_mask = mask && is_floating(mask->dtype()),
                            .mask_rows = mask ? Layout(mask->selected(mask->rank() - 1, 0)) : Layout{},
                            .mask_stride = mask ? mask->strides()[-1] : 0,
                            .generator = data_if<std::uint64_t>(call_.in[op_.generator]),
                            .dropout = op_.dropout};
      launch_blocks(gpu_, weigh<S>, b.heads * b.count, block_for(ceil_div<int64_t>(b.reached, 8)), b, reduction_bytes);
    });
  }

  Context& gpu_;
  const kind::Attention& op_;
  const Call& call_;
  const Array& q_ = *call_.in[op_.q];
  int64_t queries_ = q_.shape()[-2], keys_ = call_.in[op_.k]->shape()[-2];
  int64_t heads_ = op_.heads_of(q_), sets_ = op_.heads_of(call_.in[op_.grad] ? *call_.out[op_.dk] : *call_.in[op_.k]);
};

}  // namespace

void run_in_blocks(Context& gpu, const kind::Attention& op, const Call& call) {
  const Blocks blocks(gpu, op, call);
  call.in[op.grad] ? blocks.backward() : blocks.forward();
}

}  // namespace mantissa::detail::cuda::attention
