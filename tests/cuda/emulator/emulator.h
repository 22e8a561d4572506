// A CUDA device in software, strict where a real one is forgiving. It is a test tool: no user's program can select it.
//
// runtime.cpp and streams.cpp stand in for the CUDA runtime, threads.cpp runs kernels, warp.cpp and copies.cpp have
// their special instructions, memory.cpp guards device memory, and cublas_checker.cpp stands in for cuBLASLt.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <utility>

namespace emulator {

/// Records a fault. The next wait on the host fails, with this as the error's text.
void fault(const std::string& what);

// ---- runtime.cpp and streams.cpp. Work runs only when the host waits for it, so a missing wait gives a wrong answer.

/// The GPUs have capabilities 9.0, 8.9, 8.0, 7.5 and 7.0. EMULATOR_CAPABILITY, such as 75, replaces the first, and
/// with EMULATOR_ALIKE all are as the first.
constexpr int devices = 5;
int capability(int index);
int current_device();
/// Queues work on a stream, which must belong to the current device.
cudaError_t enqueue(cudaStream_t stream, std::function<void()> work);
bool is_captured(cudaStream_t stream);
/// Runs the stream's work so far without counting a wait, or if that goes into a graph, runs the graph at each launch.
/// This is for work that another process waits for.
void run_promptly(cudaStream_t stream);
/// Is called just after a capture has begun, for a test to play another thread.
extern std::function<void()> on_capture;

struct Kernel {
  const void* address;
  std::span<const std::byte> argument;  ///< valid only during the launch
  std::function<void()> body;
};
cudaError_t launch(const cudaLaunchConfig_t& config, Kernel kernel);

template <class Argument>
cudaError_t launch(const cudaLaunchConfig_t& config, void (*kernel)(Argument), const Argument& argument) {
  return launch(config, {reinterpret_cast<const void*>(kernel), std::as_bytes(std::span(&argument, 1)),
                         [kernel, argument] { kernel(argument); }});
}

struct Counters {
  std::int64_t waits = 0;  ///< times that the host has blocked on a device
  std::int64_t launches = 0;
  std::int64_t captures = 0, graph_launches = 0;
  std::int64_t plans = 0;  ///< calls of cuBLASLt's heuristic
  std::int64_t fused_biases = 0;
};
extern Counters counters;

// ---- threads.cpp. Each CUDA thread is a fiber, which gives way only where it has to wait for others.

constexpr unsigned warp = 32;
constexpr unsigned most_threads = 1024;
constexpr std::size_t most_shared_bytes = 227 * 1024;

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

/// The order of the blocks, warps and lanes. By default, each launch takes the next of the three.
enum class Order : std::uint8_t { forward, reverse, random, rotating };
extern Order order;

void run_grid(const cudaLaunchConfig_t& config, int capability, const std::function<void()>& kernel);
void barrier();

// ---- warp.cpp and copies.cpp. intrinsics.h gives these the names that kernels use. A `mask` must name every lane.

std::uint64_t shuffle(unsigned mask, std::uint64_t value, unsigned source);
unsigned vote(unsigned mask, bool predicate);
void warp_barrier(unsigned mask);
void mma(bool f16, float* c, const unsigned* a, unsigned b0, unsigned b1);
void load_matrices(bool transposed, unsigned* loaded, const void* row);

void start_copy(void* to, const void* from, std::size_t bytes, bool valid);
void commit_copies();
void await_copies(int pending);

// ---- memory.cpp. Fresh memory is NaN, each allocation has guard bytes, and the host cannot read any of it.

constexpr std::size_t memory_bytes = std::size_t{2} << 30;
/// Returns null if there is no room.
void* allocate(std::size_t bytes);
/// These two run in stream order.
void prepare(void* data);
void release(void* data);
/// Whether the range lies within one allocation.
bool is_allocated(const void* data, std::size_t bytes);
std::size_t allocated_bytes();
/// Makes device memory accessible or not.
void expose(bool accessible);

// ---- cublas_checker.cpp

/// Makes the heuristic find nothing for a product with a bias, as the real one may.
extern bool refuse_bias;

}  // namespace emulator
