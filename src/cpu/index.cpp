// Gather, scatter and scatter-add.
#include <algorithm>

#include "../tensor/layout.h"
#include "runtime.h"

namespace mantissa::detail::cpu {
namespace {

using std::int64_t;

/// The pairs of an item and its place in the table, for an index that has been checked.
class Walk {
 public:
  Walk(const char* op, const Array& index, int64_t table_size) : index_(index), size_(table_size) {
    const Layout distinct(index.view({outer_stride_ == 0 ? std::min<int64_t>(index.shape()[0], 1) : index.shape()[0],
                                      list_stride_ == 0 ? std::min<int64_t>(list_, 1) : list_,
                                      inner_stride_ == 0 ? std::min<int64_t>(inner_, 1) : inner_},
                                     index.strides()));
    int64_t count = 1;
    for (int axis = 0; axis < distinct.rank; ++axis) count *= distinct.sizes[axis];
    for (int64_t start = 0; start < count; start += distinct.sizes[0]) {
      const int64_t* run = places_ + distinct.offset_of(start);
      for (int64_t i = 0; i < distinct.sizes[0]; ++i) {
        const int64_t place = run[i * distinct.step()];
        if (static_cast<std::uint64_t>(place) >= static_cast<std::uint64_t>(table_size))
          fail_index(op, place, table_size);
      }
    }
  }

  /// Calls `move(table offset, item offset)` for the items at [o, from .. to, first .. last), in the order of m.
  template <class Move>
  void visit(int64_t o, int64_t from, int64_t to, int64_t first, int64_t last, const Move& move) const {
    const int64_t inner = inner_, list_stride = list_stride_, inner_stride = inner_stride_;  // which no store changes
    const int64_t table = o * size_ * inner, items = o * list_ * inner;
    const int64_t* places = places_ + o * outer_stride_;
    if (inner == 1) {
      for (int64_t m = from; m < to; ++m) move(table + places[m * list_stride], items + m);
    } else if (inner_stride == 0) {  // one index for a whole row
      for (int64_t m = from; m < to; ++m) {
        const int64_t row = table + places[m * list_stride] * inner;
#pragma omp simd
        for (int64_t i = first; i < last; ++i) move(row + i, items + m * inner + i);
      }
    } else {
      for (int64_t m = from; m < to; ++m) {
        for (int64_t i = first; i < last; ++i)
          move(table + places[m * list_stride + i * inner_stride] * inner + i, items + m * inner + i);
      }
    }
  }

 private:
  const Array& index_;
  const int64_t* places_ = index_.data<int64_t>();
  int64_t size_, list_ = index_.shape()[1], inner_ = index_.shape()[2];
  int64_t outer_stride_ = index_.strides()[0], list_stride_ = index_.strides()[1], inner_stride_ = index_.strides()[2];
};

/// Gathers, or with `scatters` copies the other way. E is any type of the elements' size.
template <bool scatters, class E>
void copy_items(const char* op, const Array& whole_table, const Array& all_items, const Array& index) {
  const Shape& shape = index.shape();
  const Walk walk(op, index, whole_table.shape()[1]);
  auto move = [table = whole_table.data<E>(), items = all_items.data<E>()](int64_t place, int64_t item) {
    (scatters ? table[place] : items[item]) = scatters ? items[item] : table[place];
  };
  parallel_for(shape[0] * shape[1], shape[2], [&](int64_t begin, int64_t end) {
    while (begin < end) {
      const int64_t from = begin % shape[1], count = std::min(shape[1] - from, end - begin);
      walk.visit(begin / shape[1], from, from + count, 0, shape[2], move);
      begin += count;
    }
  });
}

template <bool scatters>
void copy_items(const char* op, const Array& table, const Array& items, const Array& index) {
  switch (size_of(table.dtype())) {
    case 1: return copy_items<scatters, std::uint8_t>(op, table, items, index);
    case 2: return copy_items<scatters, std::uint16_t>(op, table, items, index);
    case 4: return copy_items<scatters, std::uint32_t>(op, table, items, index);
    default: return copy_items<scatters, std::uint64_t>(op, table, items, index);
  }
}

/// Each task owns some columns of the table, so no two add to one element.
template <class S>
void scatter_add(const kind::ScatterAdd& op, const Call& call) {
  constexpr int64_t columns = 128;
  const Shape& shape = call.in[op.index]->shape();
  const Walk walk(call.name, *call.in[op.index], call.out[op.table]->shape()[1]);
  auto add = [sums = call.out[op.table]->data<S>(), items = call.in[op.items]->data<S>()](int64_t place, int64_t item) {
    sums[place] += items[item];
  };
  const int64_t strips = ceil_div(shape[2], columns);
  parallel_for(shape[0] * strips, shape[1] * std::min(shape[2], columns), [&](int64_t begin, int64_t end) {
    while (begin < end) {
      const int64_t first = begin % strips, count = std::min(strips - first, end - begin);
      walk.visit(begin / strips, 0, shape[1], first * columns, std::min((first + count) * columns, shape[2]), add);
      begin += count;
    }
  });
}

}  // namespace

void run(const kind::Gather& op, const Call& call) {
  copy_items<false>(call.name, *call.in[op.table], *call.out[op.items], *call.in[op.index]);
}

void run(const kind::Scatter& op, const Call& call) {
  copy_items<true>(call.name, *call.out[op.table], *call.in[op.items], *call.in[op.index]);
}

void run(const kind::ScatterAdd& op, const Call& call) {
  if (call.compute == DType::i64) return scatter_add<std::uint64_t>(op, call);  // unsigned, so that it wraps
  with_float_type(call.compute, [&]<class S>(S) { scatter_add<S>(op, call); });
}

}  // namespace mantissa::detail::cpu
