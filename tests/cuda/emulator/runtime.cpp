// The devices, launches and memory of the CUDA runtime. All emulated GPUs share one memory.
#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string_view>
#include <vector>

#include "dry_run.h"
#include "streams.h"

namespace emulator {

Counters counters;

namespace {

/// A pool keeps all that it has ever had in use at once, until it is trimmed. Then it still keeps what its stream has
/// not yet freed.
struct Pool {
  std::size_t in_use = 0, being_freed = 0, reserved = 0;
};

struct Block {
  std::size_t bytes;
  cudaMemoryType type;
  int device;
};

struct Runtime {
  std::map<const char*, Block> blocks;
  Pool pools[devices];
  std::map<std::pair<int, const void*>, std::size_t> allowed_shared_bytes;  // for a device and a kernel

  Block block_with(const void* pointer, std::size_t bytes) const {
    const auto* data = static_cast<const char*>(pointer);
    const auto after = blocks.upper_bound(data);
    const bool is_within =
        after != blocks.begin() && data + bytes <= std::prev(after)->first + std::prev(after)->second.bytes;
    return is_within ? std::prev(after)->second : Block{0, cudaMemoryTypeUnregistered, cudaInvalidDeviceId};
  }
};

/// The runtime, locked until the end of the scope or the expression.
struct Locked {
  Runtime* operator->() const {
    static auto* const runtime = new Runtime;
    return runtime;
  }
  std::unique_lock<std::recursive_mutex> held = lock();
};

thread_local int device = 0;

/// The most shared memory that a kernel can be allowed for each block.
std::size_t shared_limit(int index) {
  const std::map<int, std::size_t> kilobytes = {{70, 96}, {75, 64}, {80, 163}, {86, 99}, {89, 99}, {90, 227}};
  return kilobytes.at(capability(index)) * 1024;
}

// A context's handle is the address of its device's index.
int contexts[devices] = {0, 1, 2, 3, 4};

CUresult current_context(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(contexts + device);
  return CUDA_SUCCESS;
}

CUresult context_number(CUcontext context, unsigned long long* number) {
  const int index = *reinterpret_cast<int*>(context);
  *number = index + devices * resets(index);
  return CUDA_SUCCESS;
}

}  // namespace

int capability(int index) {
  constexpr int capabilities[devices] = {90, 89, 80, 75, 70};
  const char* first = std::getenv("EMULATOR_CAPABILITY");
  if (std::getenv("EMULATOR_ALIKE")) index = 0;
  return index == 0 && first ? std::atoi(first) : capabilities[index];
}

int current_device() { return device; }

cudaError_t launch(const cudaLaunchConfig_t& config, Kernel kernel) {
  const Locked runtime;
  const dim3 grid = config.gridDim;
  const dim3 block = config.blockDim;
  if (grid.x == 0 || grid.x > INT32_MAX || block.x == 0 || block.x > most_threads) return cudaErrorInvalidConfiguration;
  const std::size_t allowed =
      runtime->allowed_shared_bytes.try_emplace({device, kernel.address}, 48 * 1024).first->second;
  if (config.dynamicSmemBytes > allowed) return cudaErrorInvalidValue;
  if (grid.y * grid.z * block.y * block.z != 1 || block.x % warp != 0) return cudaErrorNotSupported;  // not emulated
  ++counters.launches;
  if (dry_run) {
    const std::vector argument(kernel.argument.begin(), kernel.argument.end());
    return enqueue(config.stream, [=, address = kernel.address] { dry_run->launch(config, address, argument); });
  }
  return enqueue(config.stream,
                 [config, on = capability(device), body = std::move(kernel.body)] { run_grid(config, on, body); });
}

}  // namespace emulator

using namespace emulator;

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's
cudaError_t cudaGetDeviceCount(int* count) {
  *count = devices;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int index) {
  std::snprintf(properties->name, sizeof properties->name, "emulated");
  properties->uuid.bytes[0] = static_cast<char>(index);
  properties->major = capability(index) / 10;
  properties->minor = capability(index) % 10;
  // With only one, the sizes of tests make kernels loop over their grids.
  properties->multiProcessorCount = dry_run ? DryRun::multiprocessors : 1;
  properties->sharedMemPerBlockOptin = shared_limit(index);
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaErrorNotSupported;
  if (std::cmp_greater(value, shared_limit(device))) return cudaErrorInvalidValue;
  Locked()->allowed_shared_bytes[{device, kernel}] = value;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* index) {
  *index = device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
  device = index;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t error) {
  const Locked runtime;
  static auto* const text = new std::string;
  *text = error == cudaErrorLaunchFailure ? last_fault() : "error " + std::to_string(error);
  return text->c_str();
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** address, unsigned /*version*/,
                                             unsigned long long /*flags*/, cudaDriverEntryPointQueryResult* /*found*/) {
  if (std::string_view(name) == "cuCtxGetCurrent") *address = reinterpret_cast<void*>(current_context);
  if (std::string_view(name) == "cuCtxGetId") *address = reinterpret_cast<void*>(context_number);
  return cudaSuccess;
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* /*pool*/, const cudaMemPoolProps* properties) {
  const bool valid =
      properties->allocType == cudaMemAllocationTypePinned && properties->location.type == cudaMemLocationTypeDevice;
  return valid ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t /*pool*/, cudaMemPoolAttr /*attribute*/, void* /*value*/) {
  return cudaSuccess;
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t /*pool*/, cudaMemPoolAttr attribute, void* value) {
  *static_cast<std::uint64_t*>(value) = Locked()->pools[device].reserved;
  return attribute == cudaMemPoolAttrReservedMemCurrent ? cudaSuccess : cudaErrorNotSupported;
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t /*pool*/, std::size_t /*keep*/) {
  const Locked runtime;
  Pool& pool = runtime->pools[device];
  pool.reserved = std::min(pool.reserved, pool.in_use + pool.being_freed);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(std::size_t* available, std::size_t* total) {
  const Locked runtime;
  *available = memory_bytes - allocated_bytes();
  *total = memory_bytes;
  return cudaSuccess;
}

// A real graph could allocate, but from a second pool, which would hold the memory twice.
cudaError_t cudaMallocFromPoolAsync(void** data, std::size_t bytes, cudaMemPool_t /*pool*/, cudaStream_t stream) {
  const Locked runtime;
  if (breaks_capture()) return cudaErrorStreamCaptureUnsupported;
  *data = allocate(bytes);
  if (!*data) return cudaErrorMemoryAllocation;
  runtime->blocks[static_cast<char*>(*data)] = {bytes, cudaMemoryTypeDevice, device};
  Pool& pool = runtime->pools[device];
  pool.in_use += bytes;
  pool.reserved = std::max(pool.reserved, pool.in_use);
  return enqueue(stream, [data = *data, bytes] { dry_run ? dry_run->allocate(data, bytes) : prepare(data); });
}

cudaError_t cudaFreeAsync(void* data, cudaStream_t stream) {
  const Locked runtime;
  if (breaks_capture()) return cudaErrorStreamCaptureUnsupported;
  const auto block = runtime->blocks.extract(static_cast<char*>(data));
  if (!block) return cudaErrorInvalidValue;
  const std::size_t bytes = block.mapped().bytes;
  Pool& pool = runtime->pools[device];
  pool.in_use -= bytes;
  pool.being_freed += bytes;
  return enqueue(stream, [=, &pool] { pool.being_freed -= bytes, release(data); });
}

// The host cannot have what the pool keeps.
cudaError_t cudaMalloc(void** data, std::size_t bytes) {
  const Locked runtime;
  *data = runtime->pools[device].reserved + bytes <= memory_bytes ? allocate(bytes) : nullptr;
  if (!*data) return cudaErrorMemoryAllocation;
  runtime->blocks[static_cast<char*>(*data)] = {bytes, cudaMemoryTypeDevice, device};
  expose(true), prepare(*data), expose(false);
  return cudaSuccess;
}

// The real one may wait for the device, but a host's own allocator would not.
cudaError_t cudaFree(void* data) {
  const Locked runtime;
  if (runtime->blocks.erase(static_cast<char*>(data)) == 0) return cudaErrorInvalidValue;
  expose(true), release(data), expose(false);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** data, std::size_t bytes, unsigned /*flags*/) {
  *data = std::malloc(bytes);
  Locked()->blocks[static_cast<char*>(*data)] = {bytes, cudaMemoryTypeHost, device};
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* data) {
  Locked()->blocks.erase(static_cast<char*>(data));
  std::free(data);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const Block block = Locked()->block_with(pointer, 1);
  attributes->type = block.type;
  attributes->device = block.device;
  const bool is_in_reach = block.type == cudaMemoryTypeHost || block.device == device;
  attributes->devicePointer = is_in_reach ? const_cast<void*>(pointer) : nullptr;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int byte, std::size_t bytes, cudaStream_t stream) {
  return enqueue(stream, [=] { std::memset(data, byte, bytes); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  const Locked runtime;
  if (breaks_capture()) return cudaErrorStreamCaptureUnsupported;  // the staging memory will hold something else
  const bool up = kind == cudaMemcpyHostToDevice;
  // From memory that is not pinned, a real copy would quietly wait.
  if (runtime->block_with(up ? from : to, bytes).type != cudaMemoryTypeHost || !is_allocated(up ? to : from, bytes))
    return cudaErrorInvalidValue;
  if (dry_run && !up) std::memset(to, 0, bytes);
  return enqueue(stream, [=] { dry_run ? dry_run->transfer(bytes) : void(std::memcpy(to, from, bytes)); });
}
// NOLINTEND(readability-identifier-naming)
