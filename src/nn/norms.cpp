#include "norms.h"

#include "../autograd/ops/creation.h"
#include "../autograd/ops/statistics.h"
#include "module_state.h"

namespace mantissa::nn {

using namespace detail;

namespace {

void start_norm(const char* name, const Module& module, const Shape& sizes) {
  if (sizes.empty()) fail(name, "needs the size of at least one axis");
  checked_numel(name, sizes);
  ModuleAccess::state(module).stays_f32 = true;
}

}  // namespace

LayerNorm::LayerNorm(const Axes& sizes, const LayerNormOptions& options) : sizes_(sizes), eps_(options.eps) {
  start_norm("LayerNorm", *this, sizes);
  if (options.elementwise_affine) hold(ones(sizes), options.bias ? zeros(sizes) : Tensor());
}

Tensor LayerNorm::forward(const Tensor& x) {
  // A weight is what tells the op its axes.
  const Array& in = array_of(x, "LayerNorm");
  return layer_norm(x, weight().defined() ? weight() : ones(sizes_, in.dtype(), in.device()), bias(), {eps_});
}

RMSNorm::RMSNorm(const Axes& sizes, const NormOptions& options) : options_(options) {
  start_norm("RMSNorm", *this, sizes);
  hold(ones(sizes), {});
}

GroupNorm::GroupNorm(std::int64_t groups, std::int64_t channels, const GroupNormOptions& options)
    : groups_(groups), eps_(options.eps) {
  start_norm("GroupNorm", *this, {channels});
  if (groups < 1 || channels % groups != 0)
    fail("GroupNorm", channels, " channels do not divide into ", groups, " groups");
  if (options.affine) hold(ones({channels}), zeros({channels}));
}

BatchNorm::BatchNorm(std::int64_t channels, const BatchNormOptions& options) : options_(options) {
  start_norm("BatchNorm", *this, {channels});
  if (options.affine) hold(ones({channels}), zeros({channels}));
  mean_ = register_buffer("running_mean", zeros({channels}));
  variance_ = register_buffer("running_var", ones({channels}));
  batches_ = register_buffer("num_batches_tracked", zeros({}, DType::i64));
}

Tensor BatchNorm::forward(const Tensor& x) {
  Tensor y = batch_norm(x, mean_, variance_, weight(), bias(), {is_training(), options_.momentum, options_.eps});
  if (is_training()) update_statistic(batches_, [](const Tensor& count) { return count + 1; });
  return y;
}

}  // namespace mantissa::nn
