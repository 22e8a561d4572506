#include <cmath>

#include "../autograd/ops/common.h"
#include "../autograd/ops/creation.h"
#include "functions.h"

namespace mantissa {

using namespace detail;
using std::int64_t;

namespace {

Tensor frequencies_for(const Array& x, const RotaryOptions& options) {
  const int64_t pairs = x.shape().back() / 2;
  if (const Tensor& given = options.frequencies; given.defined()) {
    if (given.shape() != Shape{pairs})
      fail("rotary", x, " needs frequencies of [", pairs, "], but got ", array_of(given));
    return given.to(DType::f64);
  }
  if (!(options.base > 0) || std::isinf(options.base))
    fail("rotary", "the base must be finite and positive, but is ", options.base);
  std::vector<double> values(pairs);
  for (int64_t i = 0; i < pairs; ++i)
    values[i] = std::pow(options.base, -static_cast<double>(i) / static_cast<double>(pairs));
  return tensor(values, {pairs}, DType::f64, x.device());
}

}  // namespace

Tensor rotary(Tensor x, const Tensor& positions, const RotaryOptions& options) {
  const char* name = op::rotary.name;
  require_floating(name, x);
  const Array in = array_of(x);
  if (in.rank() == 0 || in.shape().back() % 2 != 0) fail(name, "needs an even number of features, but got ", in);
  const Array& places = array_of(positions, name);
  if (!broadcasts_to(places.shape(), leading(in.shape(), in.rank() - 1)))
    fail(name, "the positions ", places, " do not broadcast to all but the last axis of ", in);
  if (places.rank() > 1 && places.rank() + 1 < in.rank())
    fail(name, "the positions ", places, " could be for the batch or for the heads of ", in, ": unsqueeze them");
  if (is_floating(places.dtype()) && size_of(places.dtype()) < 4)
    fail(name, "the positions ", places, " have too few digits to tell neighbours apart: make them with DType::i64");
  require_same_device(name, in, places);
  const OpScope scope(op::rotary, {&x}, Inputs::wide);

  const Tensor angles = unsqueeze(positions.to(DType::f64), -1) * frequencies_for(in, options);
  const Tensor cosines = cos(angles).to(x.dtype()), sines = sin(angles).to(x.dtype());
  const int64_t width = in.shape().back();
  const Tensor a = options.interleaved ? slice(x, -1, 0, width, 2) : slice(x, -1, 0, width / 2);
  const Tensor b = options.interleaved ? slice(x, -1, 1, width, 2) : slice(x, -1, width / 2);
  const std::vector turned{scope.finish(a * cosines - b * sines), scope.finish(a * sines + b * cosines)};
  return options.interleaved ? flatten(stack(turned, -1), -2) : concat(turned, -1);
}

}  // namespace mantissa
