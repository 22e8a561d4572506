#include "call.h"

#include "elementwise.h"
#include "message.h"
#include "program/recorder.h"
#include "tap.h"

namespace mantissa {

void synchronize(Device device) { detail::backend(device).wait(); }

namespace detail {

Backend& backend(Device device) { return device.is_cuda() ? cuda_backend(device.index()) : cpu_backend(); }

void launch(const Call& call) {
  const Array& first = *(call.out[0] ? call.out[0] : call.in[0]);
  for (const Operands& operands : {call.in, call.out}) {
    for (const Array* array : operands) {
      if (!array) continue;
      require_same_device(call.name, first, *array);
      if (!recorder()) require_memory(call.name, *array);
    }
  }
  recorder() ? recorder()->add(call) : Tap::pass(call, backend(first.device()));
  for (const Array* array : call.out) {
    if (array) ++array->storage()->version;
  }
}

std::string kernel_name(const Call& call) {
  auto one_of = [&](std::initializer_list<const char*> names) { return std::string(names.begin()[call.op]); };
  switch (call.kind) {
    case Kind::map: {
      if (static_cast<MapOp>(call.op) != MapOp::copy) return text(call.name, call.variant > 0 ? "_backward" : "");
      return !call.in[0] ? "fill" : call.in[0]->dtype() == call.out[0]->dtype() ? "copy" : "cast";
    }
    case Kind::reduce: return one_of({call.scalars[0] == 1 ? "sum" : "mean", "max", "min", "argmax", "argmin"});
    case Kind::matmul: return one_of({"matmul", "matmul_tf32", "matmul_fp8"});
    case Kind::convolve: return one_of({"conv2d_backward_input", "conv2d_backward_weight", "conv2d"});
    case Kind::pool: return call.name + one_of({"", "", "_backward"});
    case Kind::normalize: return text(call.name, call.variant == 1 ? "_backward" : "");
    case Kind::attend: return one_of({"attention", "attention_backward"});
    case Kind::rows:
      return one_of({"softmax", "log_softmax", "softmax_backward", "log_softmax_backward", "cross_entropy",
                     "cross_entropy_backward", "cumsum"});
    case Kind::index: return one_of({"gather", "scatter_add"});
    case Kind::random: return one_of({"rand", "randn", "randint", "dropout_mask"});
    case Kind::update: return one_of({"sgd", "adam", "adamw", "assign"});
    case Kind::rescale: return call.in[0] ? "rescale_gradients" : "gradient_norm";
    case Kind::require: return "require";
    default: return call.name;
  }
}

void require_memory(const char* op, const Array& array) {
  if (!array.storage()->is_traced) return;
  fail(op, "this ", array,
       " has no values yet, because compile is recording it: use it only in ops, on the recording thread");
}

void fail_devices(const char* op, Device a, Device b) {
  fail(op, "the tensors are on different devices, ", a, " and ", b, ": move one with to(device)");
}

void fail_index(const char* op, std::int64_t index, std::int64_t size) {
  fail(op, "the index ", index, " is out of range for an axis of size ", size);
}

void fail_requirement(const char* op, const char* message, const double* value) {
  fail(op, message, value ? text(*value) : "");
}

}  // namespace detail
}  // namespace mantissa
