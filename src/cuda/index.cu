// Gather, scatter and scatter-add.
//
// Atomic additions would come in a different order each time. Instead, a stable sort of the index brings together the
// items that go to one place, and one thread adds them in their order. So the sums have the same bits as the CPU's.
#include "pack.cuh"
#include "sort.h"

namespace mantissa::detail::cuda {
namespace {

/// An index as a list of entries, each of which ties a row of the items to a row of the table. A row is all of the
/// inner axis if the index is the same along it, as in an embedding, and otherwise a single element.
struct Entries {
  const int64_t* index;
  int64_t outer, n, m, inner;  // `inner` counts rows, so it is 1 for an embedding
  int64_t strides[3];
  int64_t width;  // the elements in a row
  Reporter reporter;

  Entries(Context& gpu, const Call& call, const Array& places, const Array& table)
      : index(places.data<int64_t>()),
        outer(places.shape()[0]),
        n(table.shape()[1]),
        m(places.shape()[1]),
        inner(places.strides()[2] == 0 ? 1 : places.shape()[2]),
        strides{places.strides()[0], places.strides()[1], places.strides()[2]},
        width(places.shape()[2] / inner),
        reporter(gpu.reporter(call.name)) {}

  __host__ __device__ int64_t count() const { return outer * m * inner; }
  __host__ __device__ int64_t table_rows() const { return outer * n * inner; }

  /// What the index holds for one entry, and the row of the table that this names if it is in range.
  struct Target {
    int64_t place, row;
  };
  __device__ Target target(int64_t entry) const {
    const int64_t line = inner == 1 ? entry : quotient(entry, inner);
    const int64_t o = outer == 1 ? 0 : quotient(line, m);
    const int64_t i = entry - line * inner;
    const int64_t place = index[o * strides[0] + (line - o * m) * strides[1] + i * strides[2]];
    return {place, (o * n + (is_in_range(place) ? place : 0)) * inner + i};
  }
  __device__ bool is_in_range(int64_t place) const { return place >= 0 && place < n; }
};

/// The widest access, of up to 16 bytes, that suits every row of both arrays.
int64_t widest_access(const Entries& entries, const Array& table, const Array& items) {
  const auto bits = reinterpret_cast<std::uintptr_t>(table.data()) | reinterpret_cast<std::uintptr_t>(items.data()) |
                    entries.width * size_of(table.dtype()) | 16;
  return static_cast<int64_t>(bits & -bits);
}

/// The operands in units of V, of which a row has `vectors`.
template <class V>
struct Indexed {
  Entries entries;
  V *table, *items;
  int64_t vectors;

  Indexed(const Entries& index, const Array& whole_table, const Array& all_items)
      : entries(index),
        table(whole_table.data<V>()),
        items(all_items.data<V>()),
        vectors(index.width * size_of(whole_table.dtype()) / static_cast<int64_t>(sizeof(V))) {}
};

/// The vectors that each thread of a gather asks for before it waits for any.
constexpr int gathered = 4;

/// V is any type of the size that is moved at once.
template <class V>
__global__ void __launch_bounds__(full_block) gather_rows(MANTISSA_ARGUMENT Indexed<V> x) {
  const int64_t count = x.entries.count() * x.vectors;
  for (int64_t first = int64_t{blockIdx.x} * gathered * blockDim.x + threadIdx.x; first < count;
       first += gathered * item_stride()) {
    int64_t places[gathered], sources[gathered];
#pragma unroll
    for (int k = 0; k < gathered; ++k) {
      const int64_t at = smaller(first + k * blockDim.x, count - 1);
      const int64_t entry = quotient(at, x.vectors);
      const Entries::Target target = x.entries.target(entry);
      places[k] = target.place;
      sources[k] = (target.row - entry) * x.vectors + at;
    }
    V values[gathered];
#pragma unroll
    for (int k = 0; k < gathered; ++k) values[k] = x.entries.is_in_range(places[k]) ? x.table[sources[k]] : V{};
#pragma unroll
    for (int k = 0; k < gathered; ++k) {
      if (first + k * blockDim.x >= count) break;
      check_index(x.entries.reporter, places[k], x.entries.n);
      x.items[first + k * blockDim.x] = values[k];
    }
  }
}

template <class V>
void launch_gather(Context& gpu, const Entries& entries, const Array& table, const Array& items) {
  const Indexed<V> x(entries, table, items);
  launch_threads(gpu, gather_rows<V>, ceil_div<int64_t>(entries.count() * x.vectors, gathered), x);
}

template <class T, int size>
__device__ __forceinline__ void add_to(Stored<T, size>& total, const Stored<T, size>& more) {
  for (int i = 0; i < size; ++i) total.at[i] += more.at[i];
}

/// With no sort: a thread owns a column of the table, and goes through the m items of that column.
template <class V>
__global__ void __launch_bounds__(full_block) add_down_columns(MANTISSA_ARGUMENT Indexed<V> x) {
  const Entries& entries = x.entries;
  for (int64_t at = first_item(); at < entries.outer * entries.inner * x.vectors; at += item_stride()) {
    const int64_t line = quotient(at, x.vectors);
    const int64_t column = at - line * x.vectors;
    int64_t entry = line + quotient(line, entries.inner) * (entries.m - 1) * entries.inner;
    for (int64_t item = 0; item < entries.m; ++item, entry += entries.inner) {
      const V more = x.items[entry * x.vectors + column];
      const Entries::Target target = entries.target(entry);
      if (!check_index(entries.reporter, target.place, entries.n)) continue;
      V total = x.table[target.row * x.vectors + column];
      add_to(total, more);
      x.table[target.row * x.vectors + column] = total;
    }
  }
}

/// The entries from `first` on, each with its row of the table as its key. A bad index gets the row past the last.
struct Keys {
  Entries entries;
  int64_t first, count;
  std::uint64_t* rows;
  std::uint32_t* places;
};

__global__ void __launch_bounds__(full_block) index_keys(MANTISSA_ARGUMENT Keys k) {
  for (int64_t at = first_item(); at < k.count; at += item_stride()) {
    const Entries::Target target = k.entries.target(k.first + at);
    k.rows[at] = check_index(k.entries.reporter, target.place, k.entries.n) ? target.row : k.entries.table_rows();
    k.places[at] = static_cast<std::uint32_t>(at);
  }
}

/// The same after the sort, which has put the entries of each row into one run.
template <class V>
struct Runs {
  const std::uint64_t* rows;
  const std::uint32_t* places;
  int count;
  int64_t table_rows, vectors;
  V* table;
  const V* items;

  /// Where the run that starts at `first` ends. The steps double for as long as they stay inside it, and then halve.
  __device__ int end_of_run(int first) const {
    int last = first;
    for (int step = 1; step > 0;) {
      const bool is_inside = last + step < count && rows[last + step] == rows[first];
      last += is_inside ? step : 0;
      step = is_inside ? 2 * step : step / 2;
    }
    return last + 1;
  }
};

/// A thread for each vector of each entry. Those of the first entry of a run add up all of the run.
template <class V>
__global__ void __launch_bounds__(full_block, 4) add_runs(MANTISSA_ARGUMENT Runs<V> r) {
  constexpr int ahead = 8;  // in a long run, the items that are asked for before the first is waited for
  for (int64_t task = first_item(); task < r.count * r.vectors; task += item_stride()) {
    auto at = static_cast<int>(quotient(task, r.vectors));
    const auto row = static_cast<int64_t>(r.rows[at]);
    if (row == r.table_rows || (at > 0 && r.rows[at - 1] == r.rows[at])) continue;
    const int64_t column = task - at * r.vectors;
    V total = r.table[row * r.vectors + column];
    for (const int end = r.end_of_run(at); at < end; at += ahead) {
      V more[ahead];
#pragma unroll
      for (int k = 0; k < ahead; ++k) more[k] = at + k < end ? r.items[r.places[at + k] * r.vectors + column] : V{};
#pragma unroll
      for (int k = 0; k < ahead; ++k) {
        if (at + k < end) add_to(total, more[k]);
      }
    }
    r.table[row * r.vectors + column] = total;
  }
}

template <class V>
void launch_scatter_add(Context& gpu, const Entries& entries, const Array& table, const Array& items) {
  const Indexed<V> x(entries, table, items);
  // A sort does not pay for a few items, nor if there are enough columns to keep a GPU busy.
  const int64_t columns = entries.outer * entries.inner * x.vectors;
  if (entries.m <= 16 || columns >= 1 << 16) return launch_threads(gpu, add_down_columns<V>, columns, x);

  // A very long index goes in pieces, one after another. That keeps the order, and bounds the working memory.
  constexpr int64_t piece = 1 << 26;
  for (int64_t first = 0; first < entries.count(); first += piece) {
    const int64_t count = smaller(entries.count() - first, piece);
    KeyedPlaces sorted(gpu, count);
    launch_threads(gpu, index_keys, count, Keys{entries, first, count, sorted.keys(), sorted.places()});
    sorted.sort(bits_of(entries.table_rows()));
    launch_threads(gpu, add_runs<V>, count * x.vectors,
                   Runs<V>{sorted.keys(), sorted.places(), static_cast<int>(count), entries.table_rows(), x.vectors,
                           x.table, x.items + first * x.vectors});
  }
}

template <class V>
__global__ void __launch_bounds__(full_block) scatter_rows(MANTISSA_ARGUMENT Indexed<V> x) {
  const int64_t count = x.entries.count() * x.vectors;
  for (int64_t at = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; at < count; at += item_stride()) {
    const int64_t entry = quotient(at, x.vectors);
    const Entries::Target target = x.entries.target(entry);
    check_index(x.entries.reporter, target.place, x.entries.n);
    if (x.entries.is_in_range(target.place)) x.table[(target.row - entry) * x.vectors + at] = x.items[at];
  }
}

/// Calls `use` with a value of the widest type that the rows can be moved in.
template <class Use>
void with_widest_access(const Entries& entries, const Array& table, const Array& items, const Use& use) {
  switch (widest_access(entries, table, items)) {
    case 16: return use(uint4{});
    case 8: return use(std::uint64_t{});
    case 4: return use(std::uint32_t{});
    case 2: return use(std::uint16_t{});
    default: return use(std::uint8_t{});
  }
}

}  // namespace

void run(Context& gpu, const kind::Gather& op, const Call& call) {
  const Array& table = *call.in[op.table];
  const Array& items = *call.out[op.items];
  if (items.numel() == 0) return;
  const Entries entries(gpu, call, *call.in[op.index], table);
  with_widest_access(entries, table, items,
                     [&](auto type) { launch_gather<decltype(type)>(gpu, entries, table, items); });
}

void run(Context& gpu, const kind::Scatter& op, const Call& call) {
  const Array& table = *call.out[op.table];
  const Array& items = *call.in[op.items];
  if (items.numel() == 0) return;
  const Entries entries(gpu, call, *call.in[op.index], table);
  with_widest_access(entries, table, items, [&](auto type) {
    const Indexed<decltype(type)> x(entries, table, items);
    launch_blocks(gpu, scatter_rows<decltype(type)>, ceil_div<int64_t>(entries.count() * x.vectors, full_block),
                  full_block, x);
  });
}

void run(Context& gpu, const kind::ScatterAdd& op, const Call& call) {
  const Array& table = *call.out[op.table];
  const Array& items = *call.in[op.items];
  if (items.numel() == 0) return;
  const Entries entries(gpu, call, *call.in[op.index], table);
  // Integers are added as unsigned, so that they wrap.
  if (call.compute == DType::i64) return launch_scatter_add<Stored<std::uint64_t, 1>>(gpu, entries, table, items);
  if (call.compute == DType::f64) return launch_scatter_add<Stored<double, 1>>(gpu, entries, table, items);
  if (widest_access(entries, table, items) < 16)
    return launch_scatter_add<Stored<float, 1>>(gpu, entries, table, items);
  launch_scatter_add<Stored<float, 4>>(gpu, entries, table, items);
}

}  // namespace mantissa::detail::cuda
