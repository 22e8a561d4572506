#include "device.h"

#include <algorithm>
#include <atomic>
#include <charconv>
#include <ostream>

#include "backend.h"
#include "message.h"

namespace mantissa {
namespace {
std::atomic<int> local_rank{0};
}

void detail::set_local_rank(int rank) { local_rank = rank; }

int detail::default_gpu() { return local_rank == 0 ? 0 : local_rank % std::max(gpu_count(), 1); }

bool cuda_available() { return detail::gpu_count() > 0; }

Device Device::cuda(int index) {
  if (index < 0) detail::fail("Device::cuda", "the index must not be negative, but is ", index);
  Device device;
  device.index_ = index;
  return device;
}

Device Device::parse(const std::string& name) {
  if (name == "cpu") return cpu();
  if (name == "cuda") return cuda();
  if (name.starts_with("cuda:")) {
    int index = -1;
    const char* end = name.data() + name.size();
    if (std::from_chars(name.data() + 5, end, index).ptr == end && index >= 0) return cuda(index);
  }
  detail::fail("Device::parse", "unknown device \"", name, "\": use cpu, cuda or cuda:N");
}

std::string to_string(Device device) { return device.is_cuda() ? detail::text("cuda:", device.index()) : "cpu"; }

std::ostream& operator<<(std::ostream& out, Device device) { return out << to_string(device); }

}  // namespace mantissa
