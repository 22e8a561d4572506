// Attention: y = softmax(q k' scale) v. The weights of a head, [T, S], are never whole. They are made for a block of
// queries at a time, and made again in backward, so memory is linear in the length. A block stops at the last key that
// one of its queries sees, which under a causal mask skips half of the work.
//
// The weights are kept transposed, with a row for each key. Each lane of a vector then has a query of its own, so the
// softmax never combines lanes, and the products read k and v as they lie.
#include <utility>

#include "../../tensor/philox.h"
#include "row_math.h"
#include "sheet.h"

namespace mantissa::detail::cpu::MANTISSA_SIMD {
namespace {

/// The last two axes of one head of an array.
Matrix head_of(const Array& array, int64_t head) {
  const Shape& strides = array.strides();
  int64_t offset = 0;
  for (std::size_t axis = array.rank() - 2; axis-- > 0; head /= array.shape()[axis]) {
    offset += head % array.shape()[axis] * strides[axis];
  }
  return {array.data<char>() + offset * size_of(array.dtype()), array.dtype(), strides[-2], strides[-1]};
}

/// The sizes of one call. The queries of all heads are counted as one list, in which a *set* is those that share their
/// keys and values. So a block may span heads, and has some work for its lanes even if each head has one query.
struct AttentionSizes {
  const kind::Attention& op;
  const Call& call;
  int64_t queries = call.in[op.q]->shape()[-2], depth = call.in[op.q]->shape()[-1];
  int64_t keys = call.in[op.v]->shape()[-2], width = call.in[op.v]->shape()[-1];
  int64_t heads = op.heads_of(*call.in[op.q]), group = heads / op.heads_of(*call.in[op.k]);
  int64_t sets = op.heads_of(call.in[op.grad] ? *call.out[op.dk] : *call.in[op.k]);
  int64_t set_size = heads / sets * queries;
  int64_t block_size = smaller<int64_t>(set_size, op.causal&& keys <= 256 ? 32 : 48);  // small blocks skip more
  int64_t blocks = ceil_div(set_size, block_size);                                     // in each set
};

/// One thread's work on blocks of queries.
template <class S>
class QueryBlocks : AttentionSizes {
 public:
  explicit QueryBlocks(const AttentionSizes& sizes) : AttentionSizes(sizes) {}

  /// `begin` and `end` count the blocks of all sets.
  void forward(int64_t begin, int64_t end) {
    const Sheet<S> y(block_size, width);
    for (int64_t index = begin; index < end; ++index) {
      weigh(index);
      if (call.in[op.generator]) drop_out(p_);
      round(p_, 0, reached_);
      y.multiply(count_, width, reached_, p_.matrix().transposed(), v_, 1);
      store(y, *call.out[op.y]);
    }
  }

  /// With weights p: dv = p' g, dp = g v', ds = p (dp - sum(p dp)), dq = ds k scale, and dk = ds' q scale. This makes
  /// the heads of dk and dv for some sets, and dq for their queries.
  void backward(int64_t begin, int64_t end) {
    const Sheet<S> dq(block_size, depth), dk(keys, depth), dv(keys, width);
    const Sheet<S> g(block_size, width), g_across(width, block_size), ds(keys, block_size);
    for (int64_t set = begin; set < end; ++set) {
      dk.clear();
      dv.clear();
      for (int64_t index = set * blocks; index < (set + 1) * blocks; ++index) {
        weigh(index);
        load(g, *call.in[op.grad]);
        round(g, 0, count_);
        g_across.load_transposed(g, count_, width);
        ds.multiply(reached_, count_, width, v_.matrix(), g_across, 1);
        if (call.in[op.generator]) drop_out(ds);
        for (int64_t i = 0; i < count_; i += lanes<S>) differentiate_softmax(ds, i);
        if (call.in[op.generator]) drop_out(p_);
        round(ds, 0, reached_);
        round(p_, 0, reached_);
        dq.multiply(count_, depth, reached_, ds.matrix().transposed(), k_, scale_);
        dk.multiply(reached_, depth, count_, ds.matrix(), q_, scale_, true);
        dv.multiply(reached_, width, count_, p_.matrix(), g, 1, true);
        store(dq, *call.out[op.dq]);
      }
      dk.store(0, keys, head_of(*call.out[op.dk], set));
      dv.store(0, keys, head_of(*call.out[op.dv], set));
    }
  }

 private:
  using V = Vec<S>;

  /// Moves on to a block, and makes its weights.
  void weigh(int64_t index) {
    first_ = index / blocks * set_size + index % blocks * block_size;
    count_ = smaller(block_size, set_size - index % blocks * block_size);
    find_reach();
    load_keys();
    load(q_, *call.in[op.q]);
    round(q_, 0, count_);
    q_across_.load_transposed(q_, count_, depth);
    p_.multiply(reached_, count_, depth, k_.matrix(), q_across_, scale_);
    for (int64_t i = 0; i < count_; i += lanes<S>) softmax(i);
    if (call.in[op.generator]) draw_gains();
  }

  /// Finds how many keys each query reaches, which is up to the last one that it sees.
  void find_reach() {
    if (mask_) load(by_query_, *mask_);
    reached_ = 0;
    for (int64_t i = 0, query = first_ % queries; i < round_up(count_, lanes<S>); ++i, ++query) {
      if (query == queries) query = 0;
      int64_t& reach = reach_[i] = i >= count_ ? 0 : op.keys_in_reach(query, keys);
      while (mask_ && reach > 0 && by_query_[i][reach - 1] == hidden_) --reach;
      reached_ = reach > reached_ ? reach : reached_;
    }
    if (mask_) by_key_.load_transposed(by_query_, count_, reached_);
  }

  /// Keys are loaded only when a query reaches them, so the empty part of a cache costs nothing.
  void load_keys() {
    const int64_t head = first_ / queries / group;
    if (std::exchange(loaded_head_, head) != head) loaded_ = 0;
    if (loaded_ >= reached_) return;
    for (const auto& [sheet, from] : {std::pair(&k_, call.in[op.k]), std::pair(&v_, call.in[op.v])}) {
      sheet->load(loaded_, reached_ - loaded_, head_of(*from, head).from(loaded_, 0));
      round(*sheet, loaded_, reached_ - loaded_);
    }
    loaded_ = reached_;
  }

  /// Turns the scores of one vector of queries into weights, with zeros for the keys that they do not see.
  void softmax(int64_t i) const {
    int64_t least = keys, most = 0;
    for (int64_t lane = i; lane < smaller(i + lanes<S>, count_); ++lane) {
      least = smaller(least, reach_[lane]);
      most = reach_[lane] > most ? reach_[lane] : most;
    }
    V beyond;  // how many keys each query reaches besides those that all do
    for (int lane = 0; lane < lanes<S>; ++lane) beyond.v[lane] = static_cast<S>(reach_[i + lane] - least);
    const auto is_blind = beyond <= static_cast<double>(-least);

    V top = -infinity<S>;  // it may miss a NaN, which the total does not
    for (int64_t key = 0; key < most; ++key) {
      V score = V::load(p_[key] + i);
      if (mask_) {
        const V mask = V::load(by_key_[key] + i);
        score = where(mask == V::all(hidden_), -infinity<S>, hidden_ == 0 ? score : score + mask);
      }
      if (key >= least) score = where(beyond > static_cast<double>(key - least), score, -infinity<S>);
      score.store(p_[key] + i);
      top = where(score > top, score, top);
    }
    top = where(is_blind, 0.0, top);
    const V total = sum_over_keys(most, [&, top](int64_t key) {
      const V term = exp(V::load(p_[key] + i) - top);
      term.store(p_[key] + i);
      return term;
    });
    const V share = where(is_blind, 0.0, 1.0 / total);
    for (int64_t key = 0; key < most; ++key) (V::load(p_[key] + i) * share).store(p_[key] + i);
    for (int64_t key = most; key < reached_; ++key) V(0.0).store(p_[key] + i);
  }

  /// Turns the gradient of the weights into that of the scores, for one vector of queries.
  void differentiate_softmax(const Sheet<S>& ds, int64_t i) const {
    auto weighted = [&](int64_t key, V value) {  // a key that is not seen has no say, whatever its value
      const V weight = V::load(p_[key] + i);
      return where(weight == 0.0, 0.0, weight * value);
    };
    const V mean = sum_over_keys(reached_, [&](int64_t key) { return weighted(key, V::load(ds[key] + i)); });
    for (int64_t key = 0; key < reached_; ++key) weighted(key, V::load(ds[key] + i) - mean).store(ds[key] + i);
  }

  /// Short runs are summed first, so that the rounding of a long sum does not add up.
  template <class Term>
  MANTISSA_SHARED static V sum_over_keys(int64_t count, const Term& term) {
    constexpr int64_t run = 32;
    V total = 0.0;
    for (int64_t start = 0; start < count; start += run) {
      V partial = 0.0;
      for (int64_t key = start; key < smaller(count, start + run); ++key) partial = partial + term(key);
      total = total + partial;
    }
    return total;
  }

  /// What dropout multiplies the weights by. They take the place of the mask, which has been used.
  void draw_gains() const {
    const auto* state = call.in[op.generator]->template data<std::uint64_t>();
    const auto gain = static_cast<S>(survivor_gain(op.dropout));
    for (int64_t i = 0; i < count_; ++i) {
      const int64_t start = (first_ + i) * keys;
      unsigned kept = 0;
      for (int64_t at = start; at < start + reached_; ++at) {
        if (at == start || at % 4 == 0) kept = survivors(state, at / 4, op.dropout);
        by_query_[i][at - start] = gain * static_cast<S>(kept >> at % 4 & 1);
      }
    }
    by_key_.load_transposed(by_query_, count_, reached_);
  }
  void drop_out(const Sheet<S>& values) const {
    for (int64_t key = 0; key < reached_; ++key)
      fill_row(values[key], count_, [&](int64_t i) { return V::load(values[key] + i) * V::load(by_key_[key] + i); });
  }

  /// Calls `visit(row, count, matrix)` for each run of the block's queries that lies in one head of `array`.
  template <class Visit>
  void for_each_head(const Array& array, const Visit& visit) const {
    for (int64_t row = 0; row < count_;) {
      const int64_t query = (first_ + row) % queries, count = smaller(count_ - row, queries - query);
      visit(row, count, head_of(array, (first_ + row) / queries).from(query, 0));
      row += count;
    }
  }
  void load(const Sheet<S>& to, const Array& from) const {
    for_each_head(from, [&](int64_t row, int64_t count, const Matrix& rows) { to.load(row, count, rows); });
  }
  void store(const Sheet<S>& from, const Array& to) const {
    for_each_head(to, [&](int64_t row, int64_t count, const Matrix& rows) { from.store(row, count, rows); });
  }
  void round(const Sheet<S>& operand, int64_t first, int64_t count) const {
    if (op.products == ProductOp::tf32) operand.round_to_tf32(first, count);
  }

  const Array* mask_ = call.in[op.mask];
  S hidden_ = mask_ && is_floating(mask_->dtype()) ? -infinity<S> : 0;  // the mask's value where a key is not seen
  S scale_ = static_cast<S>(op.scale);

  int64_t first_ = 0, count_ = 0;  // the block's queries
  int64_t reach_[48] = {};         // of each
  int64_t reached_ = 0;            // by any
  int64_t loaded_head_ = -1, loaded_ = 0;
  Sheet<S> k_{keys, depth}, v_{keys, width};
  Sheet<S> q_{block_size, depth}, q_across_{depth, block_size}, p_{keys, block_size};
  int64_t pairs_ = mask_ || call.in[op.generator] ? keys : 0;
  Sheet<S> by_query_{block_size, pairs_}, by_key_{pairs_, block_size};  // the mask, or dropout's gains
};

}  // namespace

void run(const kind::Attention& op, const Call& call) {
  const AttentionSizes sizes{op, call};
  const int64_t work = round_up<int64_t>(sizes.block_size, 16) * sizes.keys * (sizes.depth + sizes.width + 64) / 16;
  with_float_type(call.compute, [&]<class S>(S) {
    if (call.in[op.grad]) {
      return parallel_for(sizes.sets, sizes.blocks * work,
                          [&](int64_t begin, int64_t end) { QueryBlocks<S>(sizes).backward(begin, end); });
    }
    parallel_for(sizes.sets * sizes.blocks, work,
                 [&](int64_t begin, int64_t end) { QueryBlocks<S>(sizes).forward(begin, end); });
  });
}

}  // namespace mantissa::detail::cpu::MANTISSA_SIMD
