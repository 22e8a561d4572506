#include "lora.h"

#include <cmath>

#include "../autograd/loading.h"
#include "../autograd/ops/common.h"
#include "../autograd/ops/creation.h"
#include "../tensor/element.h"
#include "init.h"
#include "module_state.h"

namespace mantissa::nn {

using namespace detail;

namespace {

const LoRAOptions& checked_for(const Linear& base, const LoRAOptions& options) {
  if (typeid(base) != typeid(Linear)) fail("LoRA", "wraps a plain nn::Linear, but got a ", type_name(typeid(base)));
  if (!ModuleAccess::state(base).wrapper.expired())
    fail("LoRA", "the layer \"", ModuleAccess::state(base).path(), "\" has one already: merge that first");
  if (options.rank < 1) fail("LoRA", "the rank must be positive, but is ", options.rank);
  if (!std::isfinite(options.alpha)) fail("LoRA", "alpha must be finite, but is ", options.alpha);
  require_probability("LoRA", "dropout", options.dropout);
  return options;
}

Linear factor_beside(const Tensor& weight, std::int64_t in_features, std::int64_t out_features) {
  Linear factor(in_features, out_features, {.bias = false});
  factor.to(weight.dtype());
  factor.to(weight.device());
  return factor;
}

}  // namespace

LoRA::LoRA(const Linear& base, const LoRAOptions& options)
    : options_(checked_for(base, options)),
      base_(register_module("base_layer", base)),
      down_(register_module("lora_A", factor_beside(base.weight(), base.weight().size(1), options.rank))),
      up_(register_module("lora_B", factor_beside(base.weight(), options.rank, base.weight().size(0)))) {
  init::zeros_(up_.weight());
  base_.requires_grad_(false);
  train(base.is_training());
  ModuleAccess::state(*this).wrapped = ModuleAccess::shared(base_);
}

Tensor LoRA::forward(const Tensor& x) {
  const Tensor frozen = [&] {  // calling the base would come back here
    const InsideModule call(ModuleAccess::shared(base_));
    return linear(x, base_.weight(), base_.bias());
  }();
  const Tensor narrow = down_(dropout(x, options_.dropout, is_training()));
  return frozen + up_(narrow * (options_.alpha / static_cast<double>(options_.rank)));
}

Linear LoRA::merge() const {
  std::shared_ptr<const Label> model = ModuleAccess::shared(*this);
  while (const auto owner = model->owner.lock()) model = owner;
  const_cast<ModuleState&>(static_cast<const ModuleState&>(*model))
      .visit([&](const std::string& prefix, ModuleState& each) {
        for (const auto& [name, tensor] : each.parameters) {
          if (&each == &ModuleAccess::state(base_) || &state_of(tensor) != &state_of(base_.weight())) continue;
          fail("LoRA::merge", "the base's weight is tied to \"", prefix, name,
               "\", which would change too: keep the adapter");
        }
      });
  const Bookkeeping bookkeeping;
  const DType wide = compute_type(base_.weight().dtype());
  const Tensor update = matmul(up_.weight().to(wide), down_.weight().to(wide));
  load_values(base_.weight(), base_.weight() + update * (options_.alpha / static_cast<double>(options_.rank)));
  load_values(up_.weight(), zeros_like(up_.weight()).to(wide));
  return base_;
}

}  // namespace mantissa::nn
