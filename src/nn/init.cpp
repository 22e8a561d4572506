#include "init.h"

#include <cmath>

#include "../autograd/ops/common.h"
#include "../autograd/tape.h"
#include "../tensor/generator.h"
#include "../tensor/kernels.h"
#include "module_state.h"

namespace mantissa::nn::init {

using namespace detail;

namespace {

Tensor fill_randomly(const char* op, const Tensor& tensor, RandomOp kind, double first, double second) {
  const Array& array = array_of(tensor, op);
  if (!is_floating(array.dtype())) fail(op, "needs a floating tensor, but got ", array);
  if (!std::isfinite(first) || !std::isfinite(second) || second < (kind == RandomOp::uniform ? first : 0)) {
    fail(op, kind == RandomOp::uniform ? "invalid bounds " : "invalid mean and deviation ", first, " and ", second);
  }
  if (awaits_values(tensor)) return tensor;
  const NoGrad no_grad;
  if (kind == RandomOp::uniform) return tensor.copy_(uniform(op, array, first, second));
  return tensor.copy_(wrap(draw(kind, array.shape(), compute_type(array.dtype()), array.device(), first, second)));
}

/// Zero mean, and the variance `scale` / fan, where the fan is the fan-in plus `out_weight` times the fan-out.
Tensor fill_by_fan(const char* op, const Tensor& tensor, RandomOp kind, double scale, std::int64_t out_weight) {
  const Shape& shape = array_of(tensor, op).shape();
  if (shape.size() < 2) fail(op, "a weight needs at least two axes, but got ", array_of(tensor));
  if (tensor.numel() == 0) return tensor;
  const std::int64_t fan = (shape[1] + out_weight * shape[0]) * product(shape, 2, shape.size());
  const double deviation = std::sqrt(scale / static_cast<double>(fan));
  if (kind == RandomOp::normal) return fill_randomly(op, tensor, kind, 0, deviation);
  return fill_randomly(op, tensor, kind, -std::sqrt(3.0) * deviation, std::sqrt(3.0) * deviation);
}

}  // namespace

Tensor constant_(const Tensor& tensor, double value) {
  const NoGrad no_grad;
  return tensor.fill_(value);
}

Tensor uniform_(const Tensor& tensor, double low, double high) {
  return fill_randomly("uniform_", tensor, RandomOp::uniform, low, high);
}
Tensor normal_(const Tensor& tensor, double mean, double std) {
  return fill_randomly("normal_", tensor, RandomOp::normal, mean, std);
}
Tensor xavier_uniform_(const Tensor& tensor, double gain) {
  return fill_by_fan("xavier_uniform_", tensor, RandomOp::uniform, 2 * gain * gain, 1);
}
Tensor xavier_normal_(const Tensor& tensor, double gain) {
  return fill_by_fan("xavier_normal_", tensor, RandomOp::normal, 2 * gain * gain, 1);
}
Tensor kaiming_uniform_(const Tensor& tensor, double negative_slope) {
  return fill_by_fan("kaiming_uniform_", tensor, RandomOp::uniform, 2 / (1 + negative_slope * negative_slope), 0);
}
Tensor kaiming_normal_(const Tensor& tensor, double negative_slope) {
  return fill_by_fan("kaiming_normal_", tensor, RandomOp::normal, 2 / (1 + negative_slope * negative_slope), 0);
}

}  // namespace mantissa::nn::init
