#pragma once

#include <iosfwd>
#include <string>

struct CUstream_st;  // NOLINT(readability-identifier-naming): CUDA's `cudaStream_t` points to one

namespace mantissa::detail {
int default_gpu();
}

namespace mantissa {

/// Where a tensor's elements live and its kernels run. The default is the CPU.
class Device {
 public:
  constexpr Device() = default;
  static constexpr Device cpu() { return {}; }
  /// The GPU with this index. Naming a GPU does not touch it. The default is the first, or once there is a
  /// `dist::World`, this rank's own.
  static Device cuda(int index = detail::default_gpu());
  /// Reads "cpu", "cuda" or "cuda:N".
  static Device parse(const std::string& name);

  constexpr bool is_cuda() const { return index_ >= 0; }
  /// The GPU's index, or -1 for the CPU.
  constexpr int index() const { return index_; }

  friend bool operator==(Device, Device) = default;

 private:
  int index_ = -1;
};

/// "cpu" or "cuda:N".
std::string to_string(Device device);
std::ostream& operator<<(std::ostream& out, Device device);

/// Whether this build has the CUDA back end, and the machine a GPU for it.
bool cuda_available();

/// Waits until `device` has run every op so far, and throws any error that they found. Reading a tensor does this too.
void synchronize(Device device);

/// The stream on which a GPU's ops are queued. It takes turns with CUDA's default stream, and lasts for good.
CUstream_st* cuda_stream(Device device);
/// Makes a GPU's ops take turns with another of the host's streams too: each op waits for the work that is queued
/// there, and later work there waits for the op. Null ends that. No op may run once the stream has been destroyed.
void set_host_stream(Device device, CUstream_st* stream);

/// Sets how many threads CPU kernels may use. Results are the same bits for any count.
void set_num_threads(int count);
/// How many threads CPU kernels may use. Until it is set, that is `OMP_NUM_THREADS`, or else the cores that affinity
/// and a container's quota allow. It is 1 without OpenMP, and in a child that was forked after threads had been
/// started.
int get_num_threads();

/// The instruction set of the CPU kernels: the best that the CPU has, or the one that `MANTISSA_ISA` names.
std::string cpu_isa();

}  // namespace mantissa
