// Elementwise ops near the memory's speed, for operands that come in whole aligned packs: dense ones, slices, permuted
// axes, and rows or columns that are broadcast.
//
// One kernel serves every graph of formulas, as a small interpreter. A thread first starts the copies of several packs
// of every input into its own part of shared memory, so that they are all in flight together and cost no registers.
// Then it takes each pack through the stages. Values lie there in their own dtype, which is also how they are rounded.
#include <algorithm>
#include <optional>

#include "columns.h"
#include "formula.cuh"
#include "ptx.cuh"
#include "vectors.cuh"

namespace mantissa::detail::cuda {
namespace {

/// An operand in memory, as packs along up to four axes, the innermost first.
struct Port {
  static constexpr int most_axes = 4;

  char* data;
  DType dtype;
  bool is_splat;  // all the elements of a pack are one
  int rank;
  Divisor sizes[most_axes - 1];
  unsigned strides[most_axes];  // in bytes

  __device__ __forceinline__ char* address(unsigned pack) const {
    char* at = data;
    int axis = 0;
#pragma unroll 1
    for (; axis + 1 < rank; ++axis) {
      const unsigned outer = sizes[axis].quotient(pack);
      at += std::uint64_t{pack - outer * sizes[axis].value} * strides[axis];
      pack = outer;
    }
    return at + std::uint64_t{pack} * strides[axis];
  }
};

/// Shared memory is lines of 16 bytes for each thread. A pack takes one, or in f32 two.
constexpr int line_bytes = 16 * full_block;
constexpr int lines_for(DType dtype) { return dtype == DType::f32 ? 2 : 1; }

/// Where a value lies in a thread's shared memory.
struct Cell {
  int offset = -1;  // in bytes, or -1 for none
  int stride = 0;   // from one of the packs in flight to the next
  DType dtype = DType::f32;
  float constant = 0;  // the value, if it has no cell
};

struct Stage {
  int formula, reads;
  int port;  // that takes the result, if any
  bool is_summed;
  Cell in[most_reads], out;
};

struct AlignedMaps {
  unsigned packs, threads;  // thread t takes packs t, t + threads, ...
  unsigned short_pack;      // the last, if it is short, and then it has `short_count` elements
  int short_count;
  int depth;  // packs in flight
  int inputs, length;
  float* partials;  // of column sums: a pack for each thread
  Cell sum;
  Port ports[most_group_operands];  // the inputs come first
  Cell fetched[most_group_operands];
  Stage stages[longest_group];
};

__device__ __forceinline__ uint4* line_at(int offset) {
  return reinterpret_cast<uint4*>(shared_memory<char>() + threadIdx.x * 16 + offset);
}

__device__ __forceinline__ void keep(int offset, DType dtype, const Vector& vector) {
  *line_at(offset) = vector.low;
  if (dtype == DType::f32) *line_at(offset + line_bytes) = vector.high;
}

__device__ __forceinline__ Floats read(const Cell& cell, int k) {
  if (cell.offset < 0) return splat(cell.constant);
  const int offset = cell.offset + k * cell.stride;
  const uint4 low = *line_at(offset);
  if (cell.dtype == DType::f32) return widened({low, *line_at(offset + line_bytes)}, DType::f32);
  if (cell.dtype == DType::bf16) return widened({low, {}}, DType::bf16);
  if (cell.dtype == DType::f16) return widened({low, {}}, DType::f16);
  Floats truths;
#pragma unroll
  for (int i = 0; i < 8; ++i) truths.at[i] = ((i < 4 ? low.x : low.y) >> i % 4 * 8 & 0xff) != 0 ? 1 : 0;
  return truths;
}

/// Like `narrowed`, but for booleans too.
__device__ __forceinline__ Vector encoded(const Floats& pack, DType dtype) {
  if (dtype != DType::boolean) return narrowed(pack, dtype);
  unsigned words[2] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) words[i / 4] |= unsigned{pack.at[i] != 0} << i % 4 * 8;
  return {{words[0], words[1], 0, 0}, {}};
}

// The last pack of an array may be short. These two are calls, because they are rare.

__device__ __noinline__ void fetch_short(const char* from, int bytes, int offset) {
#pragma unroll 1
  for (int i = 0; i < bytes; ++i) reinterpret_cast<char*>(line_at(offset + i / 16 * line_bytes))[i % 16] = from[i];
}

__device__ __noinline__ void put_short(char* to, int bytes, Vector vector) { memcpy(to, &vector, bytes); }

__device__ __forceinline__ void fetch(const AlignedMaps& m, const Port& port, unsigned pack, int offset) {
  const char* from = port.address(pack);
  if (port.is_splat) {
    keep(offset, DType::f32, narrowed(splat(load_one<float>(port.dtype, from, 0)), DType::f32));
  } else if (pack == m.short_pack) {
    fetch_short(from, m.short_count * static_cast<int>(size_of(port.dtype)), offset);
  } else if (port.dtype == DType::f32) {  // two threads' halves share a sector, so these go through the cache
    copy_async_cached<16>(line_at(offset), from);
    copy_async_cached<16>(line_at(offset + line_bytes), from + 16);
  } else if (port.dtype == DType::boolean) {
    copy_async_cached<8>(line_at(offset), from);
  } else {
    copy_async(line_at(offset), from, true);
  }
}

__device__ __forceinline__ void put(const AlignedMaps& m, const Port& port, unsigned pack, const Vector& vector) {
  char* to = port.address(pack);
  if (pack == m.short_pack) return put_short(to, m.short_count * static_cast<int>(size_of(port.dtype)), vector);
  if (port.dtype != DType::boolean) return put_vector(to, port.dtype, 0, vector);
  *reinterpret_cast<uint2*>(to) = {vector.low.x, vector.low.y};
}

/// Takes a pack, the k-th of those in flight, through one stage.
__device__ __forceinline__ void run_stage(const AlignedMaps& m, const Stage& stage, unsigned pack, int k) {
  Floats in[most_reads] = {};  // left unset, those that a stage does not read would stay in registers, and spill
#pragma unroll
  for (int i = 0; i < most_reads; ++i) {
    if (i >= stage.reads) break;
    in[i] = read(stage.in[i], k);
  }
  Floats out;
  apply_formula(stage.formula, out, in);
  const Vector result = encoded(out, stage.out.dtype);
  if (stage.port != MapGraph::none) put(m, m.ports[stage.port], pack, result);
  if (stage.out.offset >= 0) keep(stage.out.offset, stage.out.dtype, result);
  if (!stage.is_summed) return;
  Floats sum = widened({*line_at(m.sum.offset), *line_at(m.sum.offset + line_bytes)}, DType::f32);
  const Floats term = widened(result, stage.out.dtype);
#pragma unroll
  for (int i = 0; i < 8; ++i) sum.at[i] += term.at[i];
  keep(m.sum.offset, DType::f32, narrowed(sum, DType::f32));
}

__global__ void __launch_bounds__(full_block, 3) aligned_maps(MANTISSA_ARGUMENT AlignedMaps m) {
  const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
  if (thread >= m.threads) return;
  if (m.partials) keep(m.sum.offset, DType::f32, {});
  for (unsigned first = thread; first < m.packs; first += m.depth * m.threads) {
    const unsigned end = smaller(m.packs, first + m.depth * m.threads);
#pragma unroll 1
    for (int i = 0; i < m.inputs; ++i) {
      int offset = m.fetched[i].offset;
#pragma unroll 1
      for (unsigned pack = first; pack < end; pack += m.threads, offset += m.fetched[i].stride)
        fetch(m, m.ports[i], pack, offset);
    }
    commit_copies();
    await_copies<0>();
    int k = 0;
#pragma unroll 1
    for (unsigned pack = first; pack < end; pack += m.threads, ++k) {
#pragma unroll 1
      for (int at = 0; at < m.length; ++at) run_stage(m, m.stages[at], pack, k);
    }
  }
  if (m.partials)
    put_vector(reinterpret_cast<char*>(m.partials), DType::f32, int64_t{thread} * 8,
               narrowed(read(m.sum, 0), DType::f32));
}

bool is_supported(DType dtype) { return has_vectors(dtype) || dtype == DType::boolean; }

std::optional<Port> port_of(const Array& array) {
  const Layout layout(array);
  const int64_t size = size_of(array.dtype());
  const int64_t alignment = smaller<int64_t>(8 * size, 16);
  Port port{layout.data, layout.dtype, layout.step() == 0, layout.rank, {}, {}};
  if (layout.rank > Port::most_axes || layout.step() > 1 || (layout.rank > 1 && layout.sizes[0] % 8 != 0)) return {};
  if (!port.is_splat && (!is_supported(port.dtype) || reinterpret_cast<std::uintptr_t>(port.data) % alignment != 0))
    return {};
  for (int axis = 0; axis < layout.rank; ++axis) {
    const int64_t stride = layout.strides[axis] * size * (axis == 0 ? 8 : 1);
    if (stride > UINT32_MAX || (!port.is_splat && stride % alignment != 0)) return {};
    port.strides[axis] = static_cast<unsigned>(stride);
    if (axis + 1 < layout.rank) port.sizes[axis] = Divisor(layout.sizes[axis] / (axis == 0 ? 8 : 1));
  }
  return port;
}

/// Hands out the lines of shared memory, and takes back those whose values are no longer needed.
class Lines {
 public:
  Cell take(DType dtype, int packs = 1) {
    const int bytes = lines_for(dtype) * line_bytes;
    std::vector<int>& spare = spare_[lines_for(dtype) - 1];
    if (spare.empty()) return {std::exchange(end_, end_ + packs * bytes), packs > 1 ? bytes : 0, dtype};
    const int offset = spare.back();
    spare.pop_back();
    return {offset, 0, dtype};
  }
  void give_back(const Cell& cell) { spare_[lines_for(cell.dtype) - 1].push_back(cell.offset); }
  std::size_t bytes() const { return end_; }

 private:
  int end_ = 0;
  std::vector<int> spare_[2];
};

/// Fills in the ports, and says for each of the graph's operands which it is. False if one is not in packs.
bool assign_ports(const MapGraph& graph, AlignedMaps& m, std::vector<int>& port_for) {
  std::vector<bool> is_fetched(graph.operands.size());
  for (const MapGraph::Stage& stage : graph.stages) {
    for (const MapGraph::Source& source : stage.in) {
      if (source.operand != MapGraph::none && source.stage == MapGraph::none) is_fetched[source.operand] = true;
    }
  }
  m.inputs = static_cast<int>(std::count(is_fetched.begin(), is_fetched.end(), true));
  int next[] = {m.inputs, 0};
  for (std::size_t i = 0; i < graph.operands.size(); ++i) {
    const std::optional<Port> port = port_of(graph.operands[i]);
    if (!port) return false;
    m.ports[port_for.emplace_back(next[is_fetched[i] ? 1 : 0]++)] = *port;
  }
  return true;
}

/// Fills in the stages and the cells, and returns the bytes of shared memory that they take.
std::size_t assign_cells(const MapGraph& graph, const std::vector<int>& port_for, AlignedMaps& m) {
  constexpr int lines_in_flight = 8, deepest = 4;
  auto fetched_dtype = [&](int i) { return m.ports[i].is_splat ? DType::f32 : m.ports[i].dtype; };
  int lines_each = 0;
  for (int i = 0; i < m.inputs; ++i) lines_each += lines_for(fetched_dtype(i));
  m.depth = std::clamp(lines_in_flight / std::max(lines_each, 1), 1, deepest);
  Lines lines;
  for (int i = 0; i < m.inputs; ++i) m.fetched[i] = lines.take(fetched_dtype(i), m.depth);
  if (m.partials) m.sum = lines.take(DType::f32);

  m.length = static_cast<int>(graph.stages.size());
  std::vector<int> last_reader(m.length, MapGraph::none);
  for (int at = 0; at < m.length; ++at) {
    for (const MapGraph::Source& source : graph.stages[at].in) {
      if (source.stage != MapGraph::none) last_reader[source.stage] = at;
    }
  }
  for (int at = 0; at < m.length; ++at) {
    const MapGraph::Stage& given = graph.stages[at];
    Stage& stage = m.stages[at];
    stage.formula = given.formula;
    stage.port = given.operand == MapGraph::none ? MapGraph::none : port_for[given.operand];
    for (const auto& [operand, earlier, constant] : given.in) {
      stage.in[stage.reads++] = earlier != MapGraph::none   ? m.stages[earlier].out
                                : operand != MapGraph::none ? m.fetched[port_for[operand]]
                                                            : Cell{.constant = static_cast<float>(constant)};
    }
    for (int earlier = 0; earlier < at; ++earlier) {
      if (last_reader[earlier] == at) lines.give_back(m.stages[earlier].out);
    }
    stage.out = last_reader[at] == MapGraph::none ? Cell{.dtype = given.dtype} : lines.take(given.dtype);
  }
  return lines.bytes();
}

/// The stage whose result a Reduce sums: the last to write that matrix.
int summed_stage(const MapGraph& graph, const Array& x) {
  for (auto at = static_cast<int>(graph.stages.size()); at-- > 0;) {
    if (graph.stages[at].operand == MapGraph::none) continue;
    const Array& result = graph.operands[graph.stages[at].operand];
    if (result.storage() == x.storage() && result.offset() == x.offset())
      return has_vectors(x.dtype()) ? at : MapGraph::none;
  }
  return MapGraph::none;
}

}  // namespace

bool run_aligned_maps(Context& gpu, const MapGraph& graph, const Call* sums) {
  constexpr int64_t most_packs = INT32_MAX / 8;  // so that no thread's next pack passes 2^32
  const int64_t packs = ceil_div<int64_t>(graph.count, 8);
  const int summed = sums ? summed_stage(graph, *sums->in[kind::Reduce::x]) : MapGraph::none;
  if (graph.compute != DType::f32 || graph.count < 8 || packs > most_packs || (sums && summed == MapGraph::none) ||
      !std::ranges::all_of(graph.stages, is_supported, &MapGraph::Stage::dtype)) {
    return false;
  }
  AlignedMaps m{};
  std::vector<int> port_for;
  if (!assign_ports(graph, m, port_for)) return false;
  m.packs = static_cast<unsigned>(packs);
  m.short_count = static_cast<int>(graph.count % 8);
  m.short_pack = m.short_count > 0 ? m.packs - 1 : m.packs;

  Array partials;
  if (sums) {  // each thread then keeps to one pack of columns, in the order that columns.h lays down
    const int64_t columns = sums->out[kind::Reduce::result]->numel();
    m.threads = static_cast<unsigned>(column_parts(graph.count / columns, columns) * columns / 8);
    partials = gpu.scratch<Floats>(m.threads);
    m.partials = partials.data<float>();
    m.stages[summed].is_summed = true;
  }
  const std::size_t shared_bytes = assign_cells(graph, port_for, m);
  if (shared_bytes > gpu.shared_memory_limit()) return false;
  if (!sums) {  // threads take several packs only once there are enough of them to fill the GPU
    m.threads =
        static_cast<unsigned>(std::max(ceil_div<int64_t>(packs, m.depth), std::min(packs, gpu.resident_threads() / 3)));
  }
  launch_grid(gpu, aligned_maps, ceil_div<int64_t>(m.threads, full_block), block_for(m.threads), m, shared_bytes);
  if (sums) join_columns(gpu, partials, *sums);
  return true;
}

}  // namespace mantissa::detail::cuda
