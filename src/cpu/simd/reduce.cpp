// Reductions. The input is a matrix of [results, length]. Work is cut by its sizes alone, never by the thread count.
// Sums run in the compute type for a short stretch at a time, and those partial sums are added in double.
#include <cfloat>

#include "../../tensor/formulas.h"
#include "../../tensor/kinds/order.h"
#include "column_sums.h"

namespace mantissa::detail::cpu::MANTISSA_SIMD {
namespace {

template <class S>
using Wide = std::conditional_t<std::is_integral_v<S>, S, double>;

template <ReduceOp op, class S>
constexpr S identity() {
  using Limits = std::numeric_limits<S>;
  if constexpr (op == ReduceOp::sum) return 0;
  if constexpr (op == ReduceOp::max) return Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
  return Limits::has_infinity ? Limits::infinity() : Limits::max();
}

template <ReduceOp op, class S>
MANTISSA_SHARED Vec<S> combine(Vec<S> a, Vec<S> b) {
  using F = std::conditional_t<op == ReduceOp::sum, formula::Add,
                               std::conditional_t<op == ReduceOp::max, formula::Maximum, formula::Minimum>>;
  return F::template value<Vec<S>>({a, b, a, a, a});
}

template <ReduceOp op, class S>
MANTISSA_SHARED S combine_one(S a, S b) {
  return combine<op>(Vec<S>::all(a), Vec<S>::all(b)).v[0];
}

struct Problem {
  const kind::Reduce& reduce;
  const Array &x, &result;
  int64_t results = result.numel();
  int64_t length = quotient(x.numel(), results);
  Stream out{result};

  template <ReduceOp op, class W>
  W finished(W total) const {
    if constexpr (op == ReduceOp::sum && !std::is_integral_v<W>) return total / reduce.divisor;
    return total;
  }
};

/// The lanes of one vector of S, widened.
template <class S>
struct WideVectors {
  Native<Wide<S>> parts[lanes<S> / lanes<Wide<S>>];
};

/// Reduces elements [start, end) of a stream.
template <ReduceOp op, class S>
Wide<S> reduce_range(const Stream& in, int64_t start, int64_t end) {
  using W = Wide<S>;
  Buffer<S> buffer;
  Vec<W> total = Vec<W>::all(identity<op, W>());
  for (; start < end; start += block) {
    const int64_t n = smaller(block, end - start);
    const S* values = in.read<S>(start, n, buffer, identity<op, S>());
    const Vec<S> none = Vec<S>::all(identity<op, S>());
    Vec<S> partial = none;
    for (int64_t i = 0; i < n; i += 4 * lanes<S>) {  // four at a time, as a tree: shorter chains, and less rounding
      auto at = [&](int k) { return i + k * lanes<S> < n ? Vec<S>::load(values + i + k * lanes<S>) : none; };
      partial = combine<op>(partial, combine<op>(combine<op>(at(0), at(1)), combine<op>(at(2), at(3))));
    }
    const auto wide = bit_cast<WideVectors<S>>(__builtin_convertvector(partial.v, Native<W, lanes<S>>));
    for (const Native<W>& part : wide.parts) total = combine<op, W>(total, part);
  }
  using Lane = std::conditional_t<op == ReduceOp::sum && std::is_integral_v<W>, std::uint64_t, W>;  // which wraps
  return fold<Lane>(Native<Lane>(total.v), [](auto a, auto b) {
    if constexpr (op == ReduceOp::sum) return a + b;
    if constexpr (op == ReduceOp::max) return ((a > b) | (a != a)) ? a : b;
    if constexpr (op == ReduceOp::min) return ((a < b) | (a != a)) ? a : b;
  });
}

/// For rows that lie along memory. A few long rows are cut into pieces, so that threads can share them.
template <ReduceOp op, class S>
void reduce_rows(const Problem& p) {
  constexpr int64_t most_pieces = 64;
  const Stream in(p.x);
  const int64_t piece = round_up(ceil_div(p.length + 1, most_pieces), 32 * block);
  const int64_t pieces = p.results < most_pieces && p.length > piece ? ceil_div(p.length, piece) : 1;
  if (pieces <= 1) {
    return parallel_for(p.results, p.length + 16, [&](int64_t begin, int64_t end) {
      for (int64_t r = begin; r < end; ++r) {
        p.out.set(r, p.finished<op>(reduce_range<op, S>(in, r * p.length, (r + 1) * p.length)));
      }
    });
  }
  for (int64_t r = 0; r < p.results; ++r) {
    Wide<S> partial[most_pieces] = {};
    parallel_for(pieces, piece, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        partial[i] =
            reduce_range<op, S>(in, r * p.length + i * piece, r * p.length + smaller((i + 1) * piece, p.length));
      }
    });
    for (int64_t i = 1; i < pieces; ++i) partial[0] = combine_one<op>(partial[0], partial[i]);
    p.out.set(r, p.finished<op>(partial[0]));
  }
}

/// The input as a matrix [length, results], of which a kernel takes a strip of columns at a time.
template <class S>
class Columns {
 public:
  explicit Columns(const Problem& p) : p_(p), in_(transposes_ ? Stream(p.x) : Stream(p.x, p.reduce.axes)) {}

  /// Whether each lane should reduce one result.
  static bool suit(const Problem& p) {
    return p.results >= 4 && (lie_side_by_side(p) || p.length < 8 || are_short_rows(p));
  }

  /// Calls `visit(first, n)` for the strips of some results. Meanwhile `row` gives the rows of the strip.
  template <class Visit>
  MANTISSA_SHARED void for_each_strip(int64_t begin, int64_t end, const Visit& visit) {
    const int64_t width = transposes_ ? Short::together : block;
    for (first_ = begin; first_ < end; first_ += width) {
      n_ = smaller(width, end - first_);
      if constexpr (!std::is_integral_v<S>) {
        if (transposes_) Short{p_.length}.load(in_, first_, n_, room_);
      }
      visit(first_, n_);
    }
  }
  MANTISSA_SHARED const S* row(int64_t i) {
    return transposes_ ? room_ + i * Short::together : in_.read<S>(i * p_.results + first_, n_, room_);
  }

 private:
  using Short = AcrossRows<S>;

  static bool lie_side_by_side(const Problem& p) {
    const std::size_t kept = p.x.rank() - p.reduce.axes;
    return kept > 0 && p.x.shape()[kept - 1] > 1 && p.x.strides()[kept - 1] == 1;
  }
  static bool are_short_rows(const Problem& p) {
    return !std::is_integral_v<S> && p.length > 1 && p.length <= Short::longest;
  }

  const Problem& p_;
  bool transposes_ = are_short_rows(p_) && !lie_side_by_side(p_);
  Stream in_;
  int64_t first_ = 0, n_ = 0;
  alignas(64) S room_[Short::longest * Short::together];
};

constexpr int64_t columns_in_task = 128;

/// For results that lie side by side in memory, as a bias's gradient does, and for short rows.
template <ReduceOp op, class S>
void reduce_columns(const Problem& p) {
  using W = Wide<S>;
  parallel_for(ceil_div(p.results, columns_in_task), columns_in_task * p.length, [&](int64_t begin, int64_t end) {
    Columns<S> columns(p);
    Buffer<S> partial;
    Buffer<W> widened;
    Buffer<W> total;
    columns.for_each_strip(
        begin * columns_in_task, smaller(end * columns_in_task, p.results), [&](int64_t first, int64_t n) {
          const int64_t padded = round_up(n, lanes<S>);
          for (int64_t i = 0; i < padded; i += lanes<W>) Vec<W>::all(identity<op, W>()).store(total + i);
          for (int64_t row = 0; row < p.length;) {
            std::memcpy(partial.values, columns.row(row), padded * sizeof(S));
            while (++row < p.length && row % rows_in_part != 0) {
              const S* values = columns.row(row);
              for (int64_t i = 0; i < n; i += lanes<S>) {
                combine<op>(Vec<S>::load(partial + i), Vec<S>::load(values + i)).store(partial + i);
              }
            }
            load_run<W>(dtype_of<S>, partial, 1, padded, widened);
            for (int64_t i = 0; i < n; i += lanes<W>) {
              combine<op>(Vec<W>::load(total + i), Vec<W>::load(widened + i)).store(total + i);
            }
          }
          if (!std::is_integral_v<W> && op == ReduceOp::sum && p.reduce.divisor != 1)
            fill_row(total.values, n, [&](int64_t i) { return Vec<W>::load(total + i) / p.reduce.divisor; });
          p.out.store<W>(first, n, total);
        });
  });
}

template <ReduceOp op, class S>
void reduce(const Problem& p) {
  Columns<S>::suit(p) ? reduce_columns<op, S>(p) : reduce_rows<op, S>(p);
}

/// Each lane finds the first extreme value of one column, or its first NaN.
template <class S>
void find_extreme_in_columns(const Problem& p, bool largest) {
  using V = Vec<S>;
  parallel_for(ceil_div(p.results, columns_in_task), 2 * columns_in_task * p.length, [&](int64_t begin, int64_t end) {
    Columns<S> columns(p);
    Buffer<S> best, places;
    columns.for_each_strip(begin * columns_in_task, smaller(end * columns_in_task, p.results),
                           [&](int64_t first, int64_t n) {
                             std::memcpy(best.values, columns.row(0), round_up(n, lanes<S>) * sizeof(S));
                             fill_row(places.values, n, [](int64_t) { return V(0.0); });
                             for (int64_t row = 1; row < p.length; ++row) {
                               const S* values = columns.row(row);
                               for (int64_t i = 0; i < n; i += lanes<S>) {
                                 const V next = V::load(values + i), so_far = V::load(best + i);
                                 const auto stays = (largest ? next <= so_far : next >= so_far) || so_far != so_far;
                                 where(stays, so_far, next).store(best + i);
                                 where(stays, V::load(places + i), V::all(static_cast<S>(row))).store(places + i);
                               }
                             }
                             p.out.store<S>(first, n, places);
                           });
  });
}

template <class S>
void find_extreme(const Problem& p, bool largest) {
  if (Columns<S>::suit(p) && p.length <= 1 << 24)
    return find_extreme_in_columns<S>(p, largest);  // a float holds those places
  const Stream in(p.x);
  parallel_for(p.results, 8 * p.length, [&](int64_t begin, int64_t end) {
    Buffer<S> buffer;
    for (int64_t r = begin; r < end; ++r) {
      Ranked<S> best{in.get<S>(r * p.length), 0};
      for (int64_t start = 0; start < p.length; start += block) {
        const int64_t n = smaller(block, p.length - start);
        const S* values = in.read<S>(r * p.length + start, n, buffer);
        // Only the block's first extreme value can beat the best so far.
        const auto extreme = static_cast<S>(
            (largest ? reduce_range<ReduceOp::max, S> : reduce_range<ReduceOp::min, S>)(in, r * p.length + start,
                                                                                        r * p.length + start + n));
        if (!Ranked<S>{extreme, start}.beats(best, largest)) continue;
        int64_t i = 0;
        while (!any(Vec<S>::load(values + i) == Vec<S>::all(extreme) ||
                    Vec<S>::load(values + i) != Vec<S>::load(values + i)))
          i += lanes<S>;
        while (values[i] != extreme && values[i] == values[i]) ++i;
        best = {extreme, start + i};
      }
      p.out.set(r, best.place);
    }
  });
}

/// One mean in double, with each term divided before it is added.
double careful_mean(const Problem& p, int64_t result) {
  const Stream in(p.x);
  Buffer<double> buffer;
  double total = 0;
  for (int64_t start = 0; start < p.length; start += block) {
    const int64_t n = smaller(block, p.length - start);
    const double* values = in.read<double>(result * p.length + start, n, buffer);
    for (int64_t i = 0; i < n; ++i) total += values[i] / p.reduce.divisor / 2;
  }
  // The halves cannot overflow, and only their rounding can take a mean past the largest value.
  const bool is_largest = ::fabs(total) > DBL_MAX / 2 && ::fabs(total) < DBL_MAX / 2 * (1 + 1e-12);
  return is_largest ? ::copysign(DBL_MAX, total) : 2 * total;
}

}  // namespace

void redo_overflowed_means(const Call& reduce) {
  const kind::Reduce& op = *reduce.as<kind::Reduce>();
  if (op.divisor <= 1) return;
  const Problem p{op, *reduce.in[op.x], *reduce.out[op.result]};
  Buffer<double> buffer;
  for (int64_t start = 0; start < p.results; start += block) {
    const int64_t n = smaller(block, p.results - start);
    const double* means = p.out.read<double>(start, n, buffer);
    for (int64_t i = 0; i < n; ++i) {
      if (means[i] * 0 != 0) p.out.set(start + i, careful_mean(p, start + i));
    }
  }
}

void run(const kind::Reduce& op, const Call& call) {
  if (call.out[op.result]->numel() == 0) return;
  const Problem problem{op, *call.in[op.x], *call.out[op.result]};
  with_compute_type(call.compute, [&]<class S>(S) {
    switch (op.op) {
      case ReduceOp::sum: return reduce<ReduceOp::sum, S>(problem);
      case ReduceOp::max: return reduce<ReduceOp::max, S>(problem);
      case ReduceOp::min: return reduce<ReduceOp::min, S>(problem);
      case ReduceOp::argmax: return find_extreme<S>(problem, true);
      case ReduceOp::argmin: return find_extreme<S>(problem, false);
    }
  });
  redo_overflowed_means(call);
}

}  // namespace mantissa::detail::cpu::MANTISSA_SIMD
