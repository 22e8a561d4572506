// Collectives among GPUs. They run on a stream of their own, which forks from that of the kernels and joins it again,
// so the same calls serve eagerly and inside the capture of a graph.
#include "nccl.h"

#include <dlfcn.h>

#include <cstdio>
#include <cstring>

#include "../tensor/link.h"
#include "context.h"

namespace mantissa::detail {
namespace cuda {
namespace {

constexpr int oldest_nccl = 20900;  // 2.9.0, the first whose calls can be captured in a graph

Nccl load_nccl() {
  Nccl table{};
  constexpr const char* file = "libnccl.so.2";
  void* library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
  if (!library) library = dlopen(text(MANTISSA_CUDA_LIB, "/", file).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) table.obstacle = text("cannot load ", file, ": put its folder in LD_LIBRARY_PATH");
  auto find = [&]<class Pointer>(Pointer& function, const char* name) {
    if (library && !(function = reinterpret_cast<Pointer>(dlsym(library, name))))
      table.obstacle = text("has a ", file, " without ", name);
  };
  find(table.GetVersion, "ncclGetVersion");
  find(table.GetErrorString, "ncclGetErrorString");
  find(table.GetUniqueId, "ncclGetUniqueId");
  find(table.CommInitRank, "ncclCommInitRank");
  find(table.CommDestroy, "ncclCommDestroy");
  find(table.GroupStart, "ncclGroupStart");
  find(table.GroupEnd, "ncclGroupEnd");
  find(table.AllReduce, "ncclAllReduce");
  find(table.ReduceScatter, "ncclReduceScatter");
  find(table.Reduce, "ncclReduce");
  find(table.AllGather, "ncclAllGather");
  find(table.Broadcast, "ncclBroadcast");
  return table;
}

void check_nccl(Nccl::Status status, const char* what) {
  if (status != Nccl::success)
    fail("NCCL", what, " failed: ", nccl().GetErrorString(status), "; NCCL_DEBUG=WARN tells more");
}

/// What a rank tells the others before they connect.
struct Candidate {
  char obstacle[160];
  int version;
  cudaUUID_t gpu;
  Nccl::Id id;  // from rank 0
};

std::string obstacle_among(const std::vector<Candidate>& all) {
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    const Candidate& each = all[rank];
    const char* obstacle = each.obstacle;
    if (*obstacle != 0) return text("rank ", rank, " ", obstacle);
    if (each.version < oldest_nccl) return text("rank ", rank, " has NCCL ", each.version, ", below ", oldest_nccl);
    if (each.version != all[0].version)
      return text("ranks 0 and ", rank, " have NCCL ", all[0].version, " and ", each.version);
    for (std::size_t other = 0; other < rank; ++other) {
      if (std::memcmp(&each.gpu, &all[other].gpu, sizeof each.gpu) == 0)
        return text("ranks ", other, " and ", rank, " share a GPU");
    }
  }
  return "";
}

}  // namespace

const Nccl& nccl() {
  static const Nccl* const table = nccl_stand_in ? nccl_stand_in : new Nccl(load_nccl());
  return *table;
}

/// One that is never closed keeps its communicator until the process ends, because freeing it waits for other ranks.
class NcclLink final : public GpuLink {
 public:
  NcclLink(Context& gpu, int rank, int size, const Nccl::Id& id) : gpu_(gpu), rank_(rank), last_(size - 1) {
    const Context::Use use(gpu_);
    check_nccl(nccl().CommInitRank(&ranks_, size, id, rank), "ncclCommInitRank");
    check(cudaStreamCreateWithFlags(&beside_, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
  }

  void start(CollectiveOp op, std::span<const Span> spans) override {
    check(gpu_.order(gpu_.stream(), beside_), "cudaStreamWaitEvent");
    has_forked_ = true;
    check_nccl(nccl().GroupStart(), "ncclGroupStart");
    Nccl::Status status = Nccl::success;
    for (std::size_t i = 0; i < spans.size() && status == Nccl::success; ++i) status = add(op, spans[i]);
    const Nccl::Status ended = nccl().GroupEnd();  // a group that stayed open would swallow all later calls
    check_nccl(status != Nccl::success ? status : ended, "a collective");
  }

  void finish() override {
    if (std::exchange(has_forked_, false)) check(gpu_.order(beside_, gpu_.stream()), "cudaStreamWaitEvent");
  }

  bool is_capturing() const override { return gpu_.is_capturing(); }

  void flush() override {
    gpu_.clean_up([&] { return cudaStreamSynchronize(gpu_.stream()); });
  }

  void close() override {
    const Context::Use use(gpu_);
    check_nccl(nccl().CommDestroy(ranks_), "ncclCommDestroy");
    check(cudaStreamDestroy(beside_), "cudaStreamDestroy");
  }

 private:
  /// NCCL's parts are all of one length, so what the last rank owns beyond that takes a call of its own.
  Nccl::Status add(CollectiveOp op, const Span& span) const {
    const Nccl& table = nccl();
    const auto [count, each, size] = span.parts;
    const int64_t width = size_of(span.dtype), left = count - each * size;
    char* const rest = span.data + each * size * width;
    const Nccl::Type type = span.dtype == DType::f64 ? Nccl::f64 : Nccl::f32;
    if (op == CollectiveOp::all_reduce)
      return count > 0 ? table.AllReduce(span.data, span.data, count, type, Nccl::sum, ranks_, beside_) : Nccl::success;
    const bool sums = op == CollectiveOp::reduce_scatter;
    Nccl::Status status = Nccl::success;
    if (each > 0) {
      status = sums ? table.ReduceScatter(span.data, span.part(rank_), each, type, Nccl::sum, ranks_, beside_)
                    : table.AllGather(span.part(rank_), span.data, each * width, Nccl::u8, ranks_, beside_);
    }
    if (left == 0 || status != Nccl::success) return status;
    return sums ? table.Reduce(rest, rest, left, type, Nccl::sum, last_, ranks_, beside_)
                : table.Broadcast(rest, rest, left * width, Nccl::u8, last_, ranks_, beside_);
  }

  Context& gpu_;
  int rank_, last_;
  Nccl::Communicator ranks_ = nullptr;
  cudaStream_t beside_ = nullptr;
  bool has_forked_ = false;
};

}  // namespace cuda

std::unique_ptr<GpuLink> connect_gpus(Device device, int rank, int size, const Gather& gather, std::string& obstacle) {
  using namespace cuda;
  // A rank that threw alone would leave the others waiting, so whatever goes wrong is told at the next gathering.
  Candidate own{};
  std::vector<Candidate> all(size);
  auto attempt = [&](const auto& action) {
    try {
      action();
    } catch (const std::exception& error) {
      std::snprintf(own.obstacle, sizeof own.obstacle, "%s", error.what());
    }
    gather(&own, all.data(), sizeof own);
    obstacle = obstacle_among(all);
  };
  attempt([&] {
    if (!nccl().obstacle.empty()) throw Error(nccl().obstacle);
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, device.index()), "cudaGetDeviceProperties");
    own.gpu = properties.uuid;
    check_nccl(nccl().GetVersion(&own.version), "ncclGetVersion");
    if (rank == 0) check_nccl(nccl().GetUniqueId(&own.id), "ncclGetUniqueId");
  });
  if (!obstacle.empty()) return nullptr;

  std::unique_ptr<GpuLink> link;
  attempt([&] {
    link = std::make_unique<NcclLink>(static_cast<Context&>(cuda_backend(device.index())), rank, size, all[0].id);
  });
  if (!obstacle.empty()) fail("World", "cannot connect the GPUs, because of ", obstacle);
  return link;
}

}  // namespace mantissa::detail
