#include "context.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "../tensor/float_mode.h"
#include "../tensor/kernels.h"
#include "../tensor/message.h"
#include "../tensor/program/recorder.h"
#include "map.h"

namespace mantissa {
namespace detail::cuda {
namespace {

constexpr int oldest_capability = 75;
constexpr std::size_t default_shared_bytes = 48 * 1024;

constexpr int most_devices = 64;
std::atomic<Context*> contexts[most_devices];
std::atomic<bool> has_context;

struct Census {
  int count = 0;
  cudaError_t status = cudaGetDeviceCount(&count);  // with no driver, this fails and leaves the count unwritten

  Census() {
    if (status == cudaSuccess) return;
    count = 0;
    cudaGetLastError();
  }
};

const Census& census() {
  static const Census result;
  return result;
}

std::uint64_t this_thread() {
  static std::atomic<std::uint64_t> threads{0};
  thread_local const std::uint64_t number = ++threads;
  return number;
}

[[noreturn]] void raise(const Fault& fault) {
  if (!fault.message) fail_index(fault.name, fault.index, fault.size);
  fail_requirement(fault.name, fault.message, fault.has_value ? &fault.value : nullptr);
}

}  // namespace

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the host's own next check would find it
  fail("CUDA", what, " failed: ", cudaGetErrorString(status));
}

Context::Use::Use(Context& gpu) : lock_(gpu.mutex_) {
  int current = 0;
  check(cudaGetDevice(&current), "cudaGetDevice");
  if (gpu.was_reset_ && gpu.was_reset_())
    fail("CUDA", "cannot use ", gpu.device(), " any more, because the host has reset it, as cudaDeviceReset does");
  if (current == gpu.index_) return;
  check(cudaSetDevice(gpu.index_), "cudaSetDevice");
  previous_ = current;
}

Context::Use::~Use() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

Context::Context(int index) : index_(index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
  capability_ = 10 * properties.major + properties.minor;
  multiprocessors_ = properties.multiProcessorCount;
  shared_memory_limit_ = properties.sharedMemPerBlockOptin;
  name_ = properties.name;
  if (capability_ < oldest_capability) fail("Device", "cannot use ", describe(), ": Mantissa needs capability 7.5");

  const Use use(*this);
  // CUDA itself orders a blocking stream with the default stream. Capturing one would make the default unusable.
  check(cudaStreamCreateWithFlags(&stream_, cudaStreamDefault), "cudaStreamCreateWithFlags");
  check(cudaStreamCreateWithFlags(&capturing_, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
  check(cudaEventCreateWithFlags(&handover_, cudaEventDisableTiming), "cudaEventCreate");
  was_reset_ = watch_for_reset();

  // A pool of our own leaves the host's settings alone. It would give its memory back at every wait, if allowed to.
  cudaMemPoolProps pool{};
  pool.allocType = cudaMemAllocationTypePinned;
  pool.location.type = cudaMemLocationTypeDevice;
  pool.location.id = index;
  check(cudaMemPoolCreate(&pool_, &pool), "cudaMemPoolCreate");
  std::uint64_t keep = UINT64_MAX;
  check(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &keep), "cudaMemPoolSetAttribute");

  // With unified addressing, which every 64-bit platform has, kernels use pinned memory at its host address.
  void* pinned = nullptr;
  check(cudaHostAlloc(&pinned, segments * segment_bytes + sizeof(Fault), cudaHostAllocMapped), "cudaHostAlloc");
  ring_ = static_cast<char*>(pinned);
  fault_ = new (ring_ + segments * segment_bytes) Fault{};
  for (cudaEvent_t& event : left_) check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreate");
}

std::shared_ptr<CUevent_st> Context::timestamp() {
  const Use use(*this);
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDefault), "cudaEventCreate");
  std::shared_ptr<CUevent_st> owned(event, [this](cudaEvent_t e) { clean_up([&] { return cudaEventDestroy(e); }); });
  check(cudaEventRecord(event, stream_), "cudaEventRecord");
  return owned;
}

std::function<double()> Context::time(const std::function<void()>& work) {
  const std::shared_ptr<CUevent_st> start = timestamp();
  work();
  return [this, start, end = timestamp()] {
    const Use use(*this);
    float milliseconds = 0;
    check(cudaEventSynchronize(end.get()), "a kernel or a copy");
    check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "cudaEventElapsedTime");
    return milliseconds / 1e3;
  };
}

cudaLaunchConfig_t Context::configure(const void* kernel, int64_t blocks, int threads, std::size_t shared_bytes) {
  if (blocks > INT32_MAX) fail("CUDA", "a kernel needs ", blocks, " blocks, but a grid holds ", INT32_MAX);
  if (shared_bytes > shared_memory_limit_) {
    fail("CUDA", "a kernel needs ", shared_bytes, " bytes of shared memory, but ", describe(), " has ",
         shared_memory_limit_);
  }
  if (shared_bytes > default_shared_bytes && shared_bytes > allowed_shared_bytes_[kernel]) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(shared_bytes)),
          "cudaFuncSetAttribute");
    allowed_shared_bytes_[kernel] = shared_bytes;
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = stream_;
  return config;
}

const Array& Context::healthy_flag() {
  const Unrecorded at_once;
  const Scoped lasting(scratch_, nullptr);
  if (!healthy_.defined()) healthy_ = filled({}, 1, DType::i32, device());
  return healthy_;
}

void* Context::counters() {
  const Unrecorded at_once;
  const Scoped lasting(scratch_, nullptr);
  if (!counters_.defined()) counters_ = filled({counter_bytes / 4}, 0, DType::i32, device());
  return counters_.data();
}

Reporter Context::reporter(const char* name) { return {healthy_flag().data<int>(), fault_, name, this_thread()}; }

Array Context::healthy() {
  const Use use(*this);
  if (!recorder() && undelivered_.contains(this_thread())) return filled({}, 0, DType::boolean, device());
  return convert(healthy_flag(), DType::boolean);
}

// Any thread's read throws the error, since it may be reading the bad values. The thread that caused it gets it as
// well, and does not update until then.
void Context::wait() {
  const Use use(*this);
  check(cudaStreamSynchronize(stream_), "a kernel or a copy");
  if (const auto own = undelivered_.extract(this_thread())) raise(own.mapped());
  if (fault_->raised == 0) return;
  const Fault fault = std::exchange(*fault_, {});
  const Unrecorded at_once;
  fill(healthy_, 1);
  if (fault.thread != this_thread()) undelivered_.emplace(fault.thread, fault);
  raise(fault);
}

void Context::poll() {
  const Use use(*this);
  if (*static_cast<volatile int*>(&fault_->raised) != 0 || undelivered_.contains(this_thread())) wait();
}

bool Context::has(Feature feature) const {
  if (feature == Feature::fp8_blocks) return capability_ == 90 && CUDART_VERSION >= 12090;
  return capability_ >= (feature == Feature::fp8 ? 89 : feature == Feature::none ? oldest_capability : 80);
}

std::string Context::describe() const {
  return text(device(), " (", name_, ", capability ", capability_ / 10, ".", capability_ % 10, ")");
}

void Context::run(const Call& call) {
  const DefaultFloatMode mode;  // the host rounds the call's scalars
  const Use use(*this);
  const Turn turn(*this);
  run_group(*this, call);
}

}  // namespace detail::cuda

int detail::gpu_count() { return cuda::census().count; }

detail::Backend& detail::cuda_backend(int index) {
  using cuda::contexts, cuda::most_devices;
  static std::mutex mutex;

  const cuda::Census& found = cuda::census();
  if (found.count == 0) {
    fail("Device", "cannot use cuda:", index, ": there is no usable GPU (", cudaGetErrorString(found.status), ")");
  }
  if (index >= std::min(found.count, most_devices)) {
    fail("Device", "cannot use cuda:", index, ": the GPUs are numbered from 0 to ", found.count - 1);
  }
  if (!contexts[index]) {
    const std::lock_guard lock(mutex);
    if (!contexts[index]) contexts[index] = new cuda::Context(index);
    cuda::has_context = true;
  }
  return *contexts[index];
}

// Asking sooner would start CUDA in a program that may never need it.
bool detail::is_gpu_memory(const void* data) {
  if (!cuda::has_context) return false;
  cudaPointerAttributes memory{};
  if (cudaPointerGetAttributes(&memory, data) != cudaSuccess) cudaGetLastError();  // as in a forked child
  return memory.type == cudaMemoryTypeDevice;
}

}  // namespace mantissa
