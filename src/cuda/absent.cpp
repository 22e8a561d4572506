// Stands in for the CUDA back end in a build without it.
#include "../tensor/backend.h"
#include "../tensor/link.h"
#include "../tensor/message.h"

namespace mantissa {
namespace {

[[noreturn]] void fail_absent(const char* op, const std::string& device) {
  detail::fail(op, "cannot use ", device, ": this build of Mantissa has no CUDA back end; build it with make CUDA=1");
}

}  // namespace

int detail::gpu_count() { return 0; }

CUstream_st* cuda_stream(Device device) { fail_absent("cuda_stream", to_string(device)); }
void set_host_stream(Device device, CUstream_st* /*stream*/) { fail_absent("set_host_stream", to_string(device)); }

detail::Backend& detail::cuda_backend(int index) { fail_absent("Device", text("cuda:", index)); }
bool detail::is_gpu_memory(const void* /*data*/) { return false; }

std::unique_ptr<detail::GpuLink> detail::connect_gpus(Device device, int /*rank*/, int /*size*/,
                                                      const Gather& /*gather*/, std::string& /*obstacle*/) {
  fail_absent("World", to_string(device));
}

}  // namespace mantissa
