// Special functions, and the losses that are made of elementwise ops.
#include <cmath>
#include <numbers>

#include "../autograd/ops/common.h"
#include "../tensor/kernels.h"
#include "functions.h"

namespace mantissa {

using namespace detail;

namespace {

/// The derivative of lgamma, for f64. The reflection formula takes x above 1/2, and the recurrence
/// digamma(z) = digamma(z + 1) - 1 / z takes it above 10, where the asymptotic series is good to the last digit.
Tensor digamma(const Tensor& x) {
  using std::numbers::pi;
  const Tensor is_reflected = x < 0.5;
  const Tensor z = where(is_reflected, 1 - x, x);
  const Tensor far = z + 10, inverse = reciprocal(far), small = square(inverse);
  Tensor series = small / 12;  // Horner's rule, for the Bernoulli numbers B(2 k) / (2 k)
  for (const double term : {-691.0 / 32760, 1.0 / 132, -1.0 / 240, 1.0 / 252, -1.0 / 120, 1.0 / 12})
    series = (series + term) * small;
  Tensor y = log(far) - 0.5 * inverse - series;
  for (int i = 9; i >= 0; --i) y = y - reciprocal(z + i);
  const Tensor angle = pi * where(is_reflected, x - round(x.detach()), 0.25);
  return y - where(is_reflected, pi * cos(angle) / sin(angle), 0.0);
}

}  // namespace

Tensor lgamma(Tensor x) {
  const MapInfo& op = info(MapOp::lgamma);
  const OpScope scope({op.name, op.cast}, {&x}, Inputs::real);
  Tensor y = wrap(Array(x.shape(), scope.dtype(), x.device()));
  map_into(array_of(y), MapOp::lgamma, 0, compute_type(scope.dtype()), {.arrays = {&array_of(x)}});
  if (Entry* entry = put_on_tape(y, op.name, {&x})) {
    entry->save(x);
    entry->backward = [](Backward& b) { b.give(0, b.grad() * digamma(b.saved(0).to(DType::f64))); };
  }
  return y;
}

Tensor log_sigmoid(Tensor x) {
  const OpScope scope(op::log_sigmoid, {&x}, Inputs::real);
  return -softplus(-x);
}

Tensor huber_loss(Tensor input, Tensor target, const HuberOptions& options) {
  const double delta = options.delta;
  if (!(delta > 0) || std::isinf(delta)) fail("huber_loss", "delta must be finite and positive, but is ", delta);
  return elementwise_loss(op::huber_loss, input, target, options.reduction, [=](const Tensor& a, const Tensor& b) {
    const Tensor distance = a - b;
    return where(abs(distance) <= delta, 0.5 * square(clamp(distance, -delta, delta)),
                 delta * (abs(distance) - 0.5 * delta));
  });
}

Tensor kl_div(Tensor input, Tensor target, const KlDivOptions& options) {
  return elementwise_loss(op::kl_div, input, target, options.reduction, [&](const Tensor& log_q, const Tensor& given) {
    // What cannot occur adds nothing, whatever the input is. The logarithms are replaced first, which keeps 0 x inf
    // out of the gradients too.
    const Tensor p = options.log_target ? exp(given) : given;
    const Tensor is_void = p == 0;
    const Tensor log_p = options.log_target ? where(is_void, 0.0, given) : log(where(is_void, 1.0, p));
    return p * (log_p - where(is_void && !isnan(log_q), 0.0, log_q));
  });
}

}  // namespace mantissa
