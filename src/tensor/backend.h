// What a device provides, and what all back ends ask about a call.
#pragma once

#include <functional>
#include <span>

#include "call.h"
#include "profile.h"

namespace mantissa::detail {

/// The limits of a fused group, which let it fit in one kernel's argument.
constexpr std::size_t longest_group = 16;
constexpr std::size_t most_group_operands = 16;

/// Kinds of product that not every device has.
enum class Feature : std::uint8_t { none, bf16, tf32, fp8, fp8_blocks };

/// Memory and kernels on one device.
class Backend {
 public:
  virtual void* allocate(std::size_t bytes) = 0;
  virtual void release(void* data, std::size_t bytes) noexcept = 0;
  virtual void upload(void* to, const void* host, std::size_t bytes) = 0;
  virtual void download(void* host, const void* from, std::size_t bytes) = 0;
  virtual void run(const Call& call) = 0;

  /// Checks that kernels can use this memory of the host's. The result keeps `owner` until none of them is using it.
  virtual std::shared_ptr<const void> adopt(const char* op, const void* data, std::size_t bytes,
                                            std::shared_ptr<const void> owner) = 0;

  /// Runs `work`. Returns the bytes of working memory that its kernels would need inside a graph.
  virtual std::size_t measure_scratch(const std::function<void()>& work) { return work(), 0; }
  /// On a GPU, turns calls that have run before into a function that launches them all as one. It runs none of them.
  /// Each call gets its own `scratch`. The result is empty if the host spoiled the capture.
  virtual std::function<void()> capture(std::span<const Call* const> /*calls*/,
                                        std::span<const std::span<char>> /*scratch*/) {
    return {};
  }

  virtual MemoryStats memory() = 0;
  virtual void release_cached() = 0;
  /// Times the kernels that `work` launches, without waiting for them. The result waits, and gives their seconds.
  virtual std::function<double()> time(const std::function<void()>& work) = 0;

  virtual bool has(Feature feature) const { return feature != Feature::fp8_blocks; }
  /// The device, for messages.
  virtual std::string describe() const = 0;

  // A device that runs behind the host cannot throw when a kernel finds an error. It keeps the first one, and
  // `download`, `wait` and `poll` throw it. Until then, `healthy` is false on the device, and no optimizer updates.

  /// A new boolean on the device, or nothing if kernels throw at once.
  virtual Array healthy() { return {}; }
  /// Waits for all kernels so far.
  virtual void wait() {}
  /// Throws an error that has already come back, and otherwise does not wait.
  virtual void poll() {}

 protected:
  ~Backend() = default;  // back ends are never destroyed, because static tensors may outlive them
};

Backend& backend(Device device);
Backend& cpu_backend();
/// Defined in src/cuda, by the back end or by a stub. Throws if the device cannot be used.
Backend& cuda_backend(int index);
int gpu_count();
/// Makes `Device::cuda()` the GPU of the rank that has this place among those on its machine.
void set_local_rank(int rank);
/// Whether only a GPU can read this address. That is known once the library has used a GPU.
bool is_gpu_memory(const void* data);

/// What a call does, such as "cast" or "tanh_backward".
std::string kernel_name(const Call& call);
Traits traits_of(const Call& call);
/// Two for each multiply-add of a product, a convolution or attention. Other kernels count none.
double flops_of(const Call& call);

/// Fails if the array is a temporary of a recording, and so has no values.
void require_memory(const char* op, const Array& array);

[[noreturn]] void fail_devices(const char* op, Device a, Device b);
inline void require_same_device(const char* op, const Array& a, const Array& b) {
  if (a.device() != b.device()) fail_devices(op, a.device(), b.device());
}

/// The error for an index or label outside [0, size).
[[noreturn]] void fail_index(const char* op, std::int64_t index, std::int64_t size);
/// The error of a `require` call.
[[noreturn]] void fail_requirement(const char* op, const char* message, const double* value);

}  // namespace mantissa::detail
