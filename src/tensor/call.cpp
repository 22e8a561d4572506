#include "call.h"

#include "message.h"

namespace mantissa {

bool cuda_available() { return false; }

namespace detail {

Backend& backend(Device device) {
  if (device.is_cuda()) fail("Device", "cannot use ", device, ": this build of Mantissa has no CUDA back end");
  return cpu_backend();
}

void launch(const Call& call) {
  const Device device = call.out[0]->device();
  for (const Operands& operands : {call.in, call.out}) {
    for (const Array* array : operands) {
      if (array && array->device() != device) {
        fail(call.name, "the tensors are on different devices, ", device, " and ", array->device(),
             ": move one with to(device)");
      }
    }
  }
  backend(device).run(call);
  for (const Array* array : call.out) {
    if (array) ++array->storage()->version;
  }
}

void fail_index(const char* op, std::int64_t index, std::int64_t size) {
  fail(op, "the index ", index, " is out of range for an axis of size ", size);
}

}  // namespace detail
}  // namespace mantissa
