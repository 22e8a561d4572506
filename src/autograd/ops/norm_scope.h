#pragma once

#include <cmath>

#include "../policy/op_scope.h"

namespace mantissa::detail {

/// Under a policy x alone decides the dtype, so parameters that are kept in f32 do not widen 16-bit activations.
/// The kernel widens what it reads, so only a cast that narrows x is made.
struct NormScope : OpScope {
  [[nodiscard]] NormScope(const OpInfo& op, Tensor& x, Tensor& weight, Tensor& bias, double eps)
      : OpScope(op, {&x, promoted(weight), promoted(bias)}, Inputs::as_given) {
    if (!is_floating(x.dtype()))
      fail(op.name, "needs a floating input, but got ", array_of(x), ": convert it with to()");
    if (!(eps >= 0) || std::isinf(eps)) fail(op.name, "eps must be finite and not negative, but is ", eps);
    if (promote_types(x.dtype(), dtype()) != dtype()) x = cast(x, dtype());
  }

  static Tensor* promoted(Tensor& parameter) {
    return parameter.defined() && (!thread_state().policy || parameter.dtype() == DType::f64) ? &parameter : nullptr;
  }
};

}  // namespace mantissa::detail
