// A stand-in for NCCL on the emulator, over MPI. Where a breach of NCCL's rules would hang a real job or spoil its
// numbers now and then, this reports it every time:
//
// - All ranks make the same calls in the same order and groups, with the same counts, types and roots.
// - A group uses one stream, which belongs to the communicator's GPU, and no two ranks share a GPU.
// - Operands are on the device, and either lie apart or exactly in place.
// - All ranks capture a group or none does, and graphs are launched with those that were captured with them.
// - A communicator outlives the graphs that use it.
//
// A group reads its operands as early as its stream allows. Its results are NaN until something waits for that stream.
#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include "cuda/nccl.h"

#include <mpi.h>
#if __has_include(<nccl.h>)
#include <nccl.h>
#endif

#include <algorithm>
#include <cstring>
#include <memory>
#include <set>
#include <vector>

#include "cuda/emulator/emulator.h"
#include "stand_in.h"

struct mantissa::detail::cuda::NcclCommunicator {
  int rank, size, device;
  MPI_Comm ranks = MPI_COMM_NULL;
  std::int64_t captured_groups = 0;
  std::shared_ptr<int> graphs = std::make_shared<int>();  // each holds this

  /// The bytes of all ranks, in order.
  std::vector<char> gather(const void* own, std::size_t bytes) const {
    std::vector<char> all(bytes * size);
    if (size == 1) std::memcpy(all.data(), own, bytes);
    if (size > 1)
      MPI_Allgather(own, static_cast<int>(bytes), MPI_BYTE, all.data(), static_cast<int>(bytes), MPI_BYTE, ranks);
    return all;
  }
};

namespace emulator {
namespace {

using mantissa::detail::cuda::Nccl;
constexpr Nccl::Status invalid_usage = 5;

#if __has_include(<nccl.h>)
static_assert(sizeof(Nccl::Id) == sizeof(ncclUniqueId) && sizeof(Nccl::Type) == sizeof(ncclDataType_t) &&
              int{Nccl::u8} == ncclUint8 && int{Nccl::f32} == ncclFloat32 && int{Nccl::f64} == ncclFloat64 &&
              int{Nccl::sum} == ncclSum && Nccl::success == ncclSuccess && invalid_usage == ncclInvalidUsage);
#endif

std::string breach;
Nccl::Status refuse(const std::string& why) { return breach = why, invalid_usage; }

struct Operation {
  enum Kind : std::uint8_t { all_reduce, reduce_scatter, reduce, all_gather, broadcast } kind;
  const void* from;
  void* to;
  std::size_t count;
  Nccl::Type type;
  int root;
  Nccl::Communicator among;
  cudaStream_t stream;
  std::vector<char> result = {};

  std::size_t bytes() const { return count * (type == Nccl::f64 ? 8 : type == Nccl::f32 ? 4 : 1); }
  std::size_t bytes_read() const { return bytes() * (kind == reduce_scatter ? among->size : 1); }
  std::size_t bytes_written() const {
    return kind == reduce && among->rank != root ? 0 : bytes() * (kind == all_gather ? among->size : 1);
  }

  template <class T>
  void add_up(const std::vector<char>& all) {
    const std::size_t first = kind == reduce_scatter ? among->rank * bytes() : 0;
    auto* sums = reinterpret_cast<T*>(result.data());
    for (int rank = 0; rank < among->size; ++rank) {
      const auto* terms = reinterpret_cast<const T*>(all.data() + rank * bytes_read() + first);
      for (std::size_t i = 0; i < result.size() / sizeof(T); ++i) sums[i] += terms[i];
    }
  }

  void exchange() {
    const std::vector<char> own(static_cast<const char*>(from), static_cast<const char*>(from) + bytes_read());
    const std::vector<char> all = among->gather(own.data(), own.size());
    result.assign(bytes_written(), 0);
    if (kind < all_gather) return type == Nccl::f64 ? add_up<double>(all) : add_up<float>(all);
    std::copy_n(all.data() + (kind == broadcast ? root * bytes() : 0), result.size(), result.data());
  }
};

struct Group {
  std::vector<Operation> operations;
  std::int64_t capture = 0;  // counts the captured groups of its communicator, from 1
  std::shared_ptr<int> in_graph = {};

  void exchange() {
    std::uint64_t own[] = {0, static_cast<std::uint64_t>(capture)};
    for (const Operation& each : operations) {
      for (const std::size_t word :
           std::initializer_list<std::size_t>{each.kind + 1U, each.count, unsigned(each.type), unsigned(each.root)})
        own[0] = own[0] * 1000003 + word;
    }
    const std::vector<char> all = operations[0].among->gather(own, sizeof own);
    for (std::size_t at = 0; at < all.size(); at += sizeof own) {
      if (std::memcmp(&all[at], own, sizeof own[0]) != 0) return fault("NCCL: the ranks' calls differ");
      if (std::memcmp(&all[at], own, sizeof own) != 0)
        return fault("NCCL: the ranks did not capture this call together");
    }
    for (Operation& each : operations) each.exchange();
    for (const Operation& each : operations) std::memset(each.to, 0xff, each.result.size());
  }

  void deliver() const {
    for (const Operation& each : operations) std::ranges::copy(each.result, static_cast<char*>(each.to));
  }
};

int depth = 0;
std::vector<Operation> grouped;

Nccl::Status end_group() {
  if (depth == 0) return refuse("there is no group to end");
  if (--depth > 0 || grouped.empty()) return Nccl::success;
  const auto group = std::make_shared<Group>(Group{std::exchange(grouped, {})});
  const Operation& first = group->operations[0];
  for (const Operation& each : group->operations) {
    if (each.stream != first.stream || each.among != first.among)
      return refuse("a group mixes streams or communicators");
  }
  if (is_captured(first.stream)) {
    group->capture = ++first.among->captured_groups;
    group->in_graph = first.among->graphs;
  }
  if (current_device() != first.among->device || enqueue(first.stream, [group] { group->exchange(); }) != cudaSuccess)
    return refuse("the stream is not of the communicator's GPU, or is outside the capture");
  run_promptly(first.stream);
  enqueue(first.stream, [group] { group->deliver(); });
  ++nccl_groups;
  return Nccl::success;
}

Nccl::Status add(const Operation& call) {
  const auto *from = static_cast<const char*>(call.from), *to = static_cast<const char*>(call.to);
  if (!is_allocated(from, call.bytes_read()) || !is_allocated(to, call.bytes_written()))
    return refuse("an operand is not within the device's memory");
  if (call.root < 0 || call.root >= call.among->size) return refuse("there is no such root");
  const auto own = static_cast<std::ptrdiff_t>(call.among->rank * call.bytes());
  const std::ptrdiff_t in_place = call.kind == call.reduce_scatter ? own : call.kind == call.all_gather ? -own : 0;
  if (from < to + call.bytes_written() && to < from + call.bytes_read() && to - from != in_place)
    return refuse("the operands overlap, but are not in place");
  grouped.push_back(call);
  ++depth;
  return end_group();
}

Nccl::Status connect(Nccl::Communicator* made, int size, Nccl::Id id, int rank) {
  auto among = std::make_unique<mantissa::detail::cuda::NcclCommunicator>();
  *among = {rank, size, current_device()};
  if (std::strcmp(id.bytes, "from rank 0") != 0) return refuse("the id is not that of ncclGetUniqueId");
  if (size > 1) MPI_Comm_split(MPI_COMM_WORLD, 0, rank, &among->ranks);
  const auto device = static_cast<char>(among->device);
  const std::vector<char> devices = among->gather(&device, 1);
  if (std::set(devices.begin(), devices.end()).size() != devices.size()) return refuse("two ranks share a GPU");
  *made = among.release();
  return Nccl::success;
}

}  // namespace

std::int64_t nccl_groups = 0;

Nccl& nccl_stand_in() {
  using Among = Nccl::Communicator;
  using Type = Nccl::Type;
  using std::size_t;
  static Nccl table{
      [](int* version) { return *version = 22809, Nccl::success; },
      [](Nccl::Status) { return breach.c_str(); },
      [](Nccl::Id* id) { return *id = {"from rank 0"}, Nccl::success; },
      connect,
      [](Among among) {
        if (among->graphs.use_count() > 1) return refuse("a graph still uses the communicator");
        delete among;
        return Nccl::success;
      },
      [] { return ++depth, Nccl::success; },
      end_group,
      [](const void* from, void* to, size_t count, Type type, Nccl::Op, Among among, cudaStream_t stream) {
        return add({Operation::all_reduce, from, to, count, type, 0, among, stream});
      },
      [](const void* from, void* to, size_t each, Type type, Nccl::Op, Among among, cudaStream_t stream) {
        return add({Operation::reduce_scatter, from, to, each, type, 0, among, stream});
      },
      [](const void* from, void* to, size_t count, Type type, Nccl::Op, int root, Among among, cudaStream_t stream) {
        return add({Operation::reduce, from, to, count, type, root, among, stream});
      },
      [](const void* from, void* to, size_t each, Type type, Among among, cudaStream_t stream) {
        return add({Operation::all_gather, from, to, each, type, 0, among, stream});
      },
      [](const void* from, void* to, size_t count, Type type, int root, Among among, cudaStream_t stream) {
        return add({Operation::broadcast, from, to, count, type, root, among, stream});
      },
      ""};
  return table;
}

[[maybe_unused]] static const bool is_installed = (mantissa::detail::cuda::nccl_stand_in = &nccl_stand_in()) != nullptr;

}  // namespace emulator
