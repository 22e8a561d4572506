#include "../autograd/ops/common.h"
#include "../autograd/ops/norm_scope.h"
#include "functions.h"

namespace mantissa {

using namespace detail;
using std::int64_t;

Tensor group_norm(Tensor x, int64_t groups, Tensor weight, Tensor bias, const NormOptions& options) {
  const char* name = op::group_norm.name;
  require_floating(name, x);
  const Array in = array_of(x);
  if (in.rank() < 2) fail(name, "needs an input [N, C, ...], but got ", in);
  const int64_t channels = in.shape()[1];
  if (groups < 1 || channels % groups != 0)
    fail(name, "the ", channels, " channels of ", in, " do not divide into ", groups, " groups");
  for (const auto& [what, each] : {std::pair("weight", weight), std::pair("bias", bias)}) {
    if (!each.defined()) continue;
    if (each.shape() != Shape{channels})
      fail(name, "the ", channels, " channels of ", in, " need a ", what, " of [", channels, "], but got ",
           array_of(each));
    require_same_device(name, in, array_of(each));
  }
  const double eps = options.eps.value_or(1e-5);
  const NormScope scope(op::group_norm, x, weight, bias, eps);

  const DType wide = compute_type(scope.dtype());
  const int64_t pixels = product(in.shape(), 2, in.rank());
  const Tensor rows = reshape(cast(x, wide), {in.shape()[0], groups, channels / groups * pixels});
  Tensor y = reshape(layer_norm(rows, {}, {}, {eps}), {in.shape()[0], channels, pixels});
  if (weight.defined()) y = y * unsqueeze(cast(weight, wide), 1);
  if (bias.defined()) y = y + unsqueeze(cast(bias, wide), 1);
  return scope.finish(reshape(y, in.shape()));
}

}  // namespace mantissa
