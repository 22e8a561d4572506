// One GPU. context.cpp has its stream and the errors that its kernels find, memory.cpp its memory and transfers,
// graph.cpp the capture of CUDA graphs, nccl.cpp its exchanges with other ranks, and host.cpp what it takes to share
// the GPU with the host's own CUDA code.
#pragma once

#include <cuda_runtime.h>

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "../tensor/backend.h"
#include "../tensor/message.h"

namespace mantissa::detail::cuda {

using std::int64_t;

/// Throws unless a call to the runtime succeeded.
void check(cudaError_t status, const char* what);

/// The elements of an array, or null for one that is absent.
template <class T>
T* data_if(const Array* array) {
  return array && array->defined() ? array->data<T>() : nullptr;
}

/// The first error that a kernel found. It lies in pinned host memory, which the device writes directly.
struct Fault {
  int raised;
  bool has_value;
  const char* name;     // literals on the host, which the device only copies
  const char* message;  // null for a bad index
  int64_t index, size;
  double value;
  std::uint64_t thread = 0;  // of the host, that launched the kernel
};

/// How a kernel reports an error.
struct Reporter {
  int* healthy;
  Fault* fault;
  const char* name;
  std::uint64_t thread;
};

class Products;

class Context final : public Backend {
 public:
  explicit Context(int index);

  void* allocate(std::size_t bytes) override;
  void release(void* data, std::size_t bytes) noexcept override;
  void upload(void* to, const void* host, std::size_t bytes) override;
  void download(void* host, const void* from, std::size_t bytes) override;
  void run(const Call& call) override;
  std::shared_ptr<const void> adopt(const char* op, const void* data, std::size_t bytes,
                                    std::shared_ptr<const void> owner) override;
  std::size_t measure_scratch(const std::function<void()>& work) override;
  std::function<void()> capture(std::span<const Call* const> calls, std::span<const std::span<char>> scratch) override;
  bool has(Feature feature) const override;
  std::string describe() const override;
  Array healthy() override;
  void wait() override;
  void poll() override;
  MemoryStats memory() override;
  void release_cached() override;
  std::function<double()> time(const std::function<void()>& work) override;

  Device device() const { return Device::cuda(index_); }
  /// The stream that kernels are launched on. During a capture it is another, so only a launch may ask.
  cudaStream_t stream() const { return stream_; }
  cudaStream_t lasting_stream();
  void set_host_stream(cudaStream_t stream);
  /// Such as 89 for 8.9.
  int capability() const { return capability_; }
  /// The most shared memory that one block can have, in bytes.
  std::size_t shared_memory_limit() const { return shared_memory_limit_; }
  /// How to launch `kernel` on the stream. If it needs more shared memory than a kernel has by default, it gets leave.
  cudaLaunchConfig_t configure(const void* kernel, int64_t blocks, int threads, std::size_t shared_bytes);
  /// About as many threads as the device runs at once.
  int64_t resident_threads() const { return int64_t{2048} * multiprocessors_; }
  Reporter reporter(const char* name);
  /// Working memory. Like any array, it may be dropped as soon as its last kernel is launched.
  template <class T>
  Array scratch(int64_t count) const {
    return {{count * static_cast<int64_t>(sizeof(T))}, DType::u8, device()};
  }
  /// Counters through which the blocks of one launch can meet: zeros, which a kernel must leave as zeros.
  static constexpr int64_t counter_bytes = 16384;
  void* counters();
  /// cuBLASLt's state, made on first use.
  Products& products();

 private:
  friend class NcclLink;

  /// Holds the context's lock, and makes its GPU current. The host's own choice of GPU comes back afterwards.
  class Use {
   public:
    explicit Use(Context& gpu);
    ~Use();

   private:
    std::lock_guard<std::recursive_mutex> lock_;
    int previous_ = -1;
  };

  /// Orders what is queued in its scope with the host's stream, both ways. The lock must be held.
  class Turn {
   public:
    explicit Turn(Context& gpu);
    ~Turn();

   private:
    Context& gpu_;
    cudaStream_t host_;
  };

  /// The working memory of one launch, laid out as a stack. A program's first run only measures the stack. In a graph,
  /// the blocks lie in `room`, which is part of the program's workspace.
  struct Scratch {
    std::span<char> room = {};
    std::vector<std::pair<void*, std::size_t>> blocks = {};  // the address and the end of each that is in use
    std::size_t height = 0;                                  // the highest end so far
  };
  bool is_capturing() const { return stream_ == capturing_; }
  void* take_from_pool(std::size_t bytes);

  /// Runs a destructor's `action`, unless the runtime has shut down or the host has reset the GPU. Both free it all.
  template <class Action>
  void clean_up(const Action& action) noexcept {
    try {
      const Use use(*this);
      check(action(), "cleaning up");
    } catch (const std::exception&) {
      return;  // if the GPU has failed for good, the next call that can throw will say so
    }
  }
  /// Makes the work that is queued on `later` from now on wait for that on `earlier` so far.
  cudaError_t order(cudaStream_t earlier, cudaStream_t later);

  // Transfers pass through a ring of pinned memory. An event tells when the device has finished with a segment.
  static constexpr std::size_t segments = 4;
  static constexpr std::size_t segment_bytes = std::size_t{4} << 20;
  char* stage(std::size_t bytes);
  const Array& healthy_flag();
  /// An event that marks the time at which the work so far ends.
  std::shared_ptr<CUevent_st> timestamp();

  int index_;
  int capability_ = 0;
  int multiprocessors_ = 0;
  std::size_t shared_memory_limit_ = 0;
  std::map<const void*, std::size_t> allowed_shared_bytes_;  // of the kernels that have asked for more than the default
  std::string name_;
  std::recursive_mutex mutex_;
  cudaStream_t stream_ = nullptr;
  cudaStream_t capturing_ = nullptr;  // takes the place of the stream while a graph is captured
  cudaStream_t host_stream_ = nullptr;
  cudaEvent_t handover_ = nullptr;
  std::function<bool()> was_reset_;
  bool has_warned_of_capture_ = false;
  Scratch* scratch_ = nullptr;
  cudaMemPool_t pool_ = nullptr;
  std::size_t bytes_in_use_ = 0, peak_bytes_ = 0;
  Fault* fault_ = nullptr;
  Array counters_;
  Array healthy_;                               // an i32, which kernels clear
  std::map<std::uint64_t, Fault> undelivered_;  // errors that another thread's read came upon first
  char* ring_ = nullptr;
  cudaEvent_t left_[segments] = {};
  std::size_t segment_ = 0;
  std::size_t used_ = 0;
  std::shared_ptr<Products> products_;
};

/// Returns a test of whether the host has since reset the current GPU, which destroys all streams and memory on it.
std::function<bool()> watch_for_reset();

// The kernels, one for each kind of call. Those for maps are in map.h.
void run(Context& gpu, const kind::Reduce& op, const Call& call);
void run(Context& gpu, const kind::Matmul& op, const Call& call);
void run(Context& gpu, const kind::Convolve& op, const Call& call);
void run(Context& gpu, const kind::ChannelSums& op, const Call& call);
void run(Context& gpu, const kind::Pool& op, const Call& call);
void run(Context& gpu, const kind::BatchNorm& op, const Call& call);
void run(Context& gpu, const kind::BatchNormBackward& op, const Call& call);
void run(Context& gpu, const kind::Normalize& op, const Call& call);
void run(Context& gpu, const kind::NormalizeBackward& op, const Call& call);
void run(Context& gpu, const kind::Attention& op, const Call& call);
void run(Context& gpu, const kind::Softmax& op, const Call& call);
void run(Context& gpu, const kind::SoftmaxBackward& op, const Call& call);
void run(Context& gpu, const kind::CrossEntropy& op, const Call& call);
void run(Context& gpu, const kind::CrossEntropyBackward& op, const Call& call);
void run(Context& gpu, const kind::Cumsum& op, const Call& call);
void run(Context& gpu, const kind::Order& op, const Call& call);
void run(Context& gpu, const kind::Gather& op, const Call& call);
void run(Context& gpu, const kind::Scatter& op, const Call& call);
void run(Context& gpu, const kind::ScatterAdd& op, const Call& call);
void run(Context& gpu, const kind::Random& op, const Call& call);
void run(Context& gpu, const kind::Update& op, const Call& call);
void run(Context& gpu, const kind::Rescale& op, const Call& call);
void run(Context& gpu, const kind::Quantize& op, const Call& call);
void run(Context& gpu, const kind::UpdateScales& op, const Call& call);
void run(Context& gpu, const kind::Round& op, const Call& call);
void run(Context& gpu, const kind::Require& op, const Call& call);
inline void run(Context& /*gpu*/, const kind::Routine& /*op*/, const Call& call) {
  fail(call.name, "runs only on the CPU");
}
inline void run(Context& /*gpu*/, const kind::Collective& op, const Call& call) { op.channel->run(call); }

/// Runs in one launch some of the maps of single numbers that `calls` starts with, and returns how many.
std::size_t run_scalar_maps(Context& gpu, std::span<const Call* const> calls);

}  // namespace mantissa::detail::cuda
