#include "ema.h"

#include "../autograd/loading.h"
#include "../autograd/ops/ops.h"
#include "../tensor/kernels.h"
#include "../tensor/program/recorder.h"
#include "checks.h"
#include "narrow_weights.h"
#include "sharding.h"

namespace mantissa::optim {

using namespace detail;

Ema::Ema(const Several& optimizers, double decay) : decay_(decay) {
  require_fraction("Ema", "decay", decay);
  if (optimizers.empty()) fail("Ema", "got no optimizer");
  const Bookkeeping bookkeeping;
  for (const Optimizer& optimizer : optimizers) {
    Followed each{optimizer.averaged_, optimizer.steps_, clone(optimizer.steps_), optimizer.parameters(), {}};
    for (const Tensor& parameter : each.parameters)
      each.averages.push_back(clone(precise_value(parameter).to(compute_type(parameter.dtype()))));
    followed_.push_back(std::move(each));
  }
}

void Ema::require_ready(const char* op) const {
  refuse_in_recording(op, "an Ema", "use it between steps");
  for (const Followed& each : followed_) {
    if (each.shared->is_swapped) fail(op, "the parameters already hold the averages: end the scope of swap_in first");
    if (each.shared->parameters != each.parameters.size()) {
      fail(op, "it averages ", each.parameters.size(), " parameters, but the optimizer now has ",
           each.shared->parameters, ": make the Ema after add_group");
    }
  }
}

void Ema::update() {
  require_ready("Ema::update");
  const Bookkeeping bookkeeping;
  for (const auto& [shared, steps, steps_seen, parameters, averages] : followed_) {
    convert_in_place(steps_seen, DType::f64, steps.device());
    const Tensor has_stepped = steps != steps_seen;
    for (std::size_t p = 0; p < parameters.size(); ++p) {
      const Tensor &parameter = parameters[p], &average = averages[p];
      convert_in_place(average, promote_types(average.dtype(), parameter.dtype()), parameter.device());
      average += where(has_stepped.to(parameter.device()), (1 - decay_) * (precise_value(parameter) - average), 0.0);
    }
    steps_seen.copy_(steps);
  }
}

Ema::Swap::Swap(const Ema& ema) {
  ema.require_ready("Ema::swap_in");
  const Bookkeeping bookkeeping;
  for (const Followed& each : ema.followed_) {
    optimizers_.push_back(each.shared);
    for (const Tensor& parameter : each.parameters) {
      for (const Tensor& tensor : {parameter, held_remainder(parameter)}) {
        if (tensor.defined()) own_values_.emplace_back(tensor, clone(tensor));
      }
    }
  }
  try {
    for (const Followed& each : ema.followed_) {
      for (std::size_t p = 0; p < each.parameters.size(); ++p) {
        const Tensor& parameter = each.parameters[p].copy_(each.averages[p]);
        if (held_remainder(parameter).defined()) overwrite_remainder(parameter, each.averages[p].to(DType::f32));
      }
    }
  } catch (...) {
    restore();
    throw;
  }
  for (const std::shared_ptr<AveragedState>& each : optimizers_) each->is_swapped = true;
}

void Ema::Swap::restore() const {
  for (const std::shared_ptr<AveragedState>& each : optimizers_) each->is_swapped = false;
  const Bookkeeping bookkeeping;
  for (const auto& [tensor, own] : own_values_) tensor.copy_(own);
}

Ema::Swap::~Swap() {
  try {
    restore();
  } catch (const std::exception& error) {
    warn(error.what());
  }
}

StateDict Ema::tensors() const {
  StateDict all;
  std::size_t p = 0;
  for (std::size_t i = 0; i < followed_.size(); ++i) {
    all.set(text("step_count.", i), followed_[i].steps_seen);
    for (const Tensor& average : followed_[i].averages) all.set(text("average.", p++), average);
  }
  return all;
}

StateDict Ema::state_dict() const {
  StateDict copies;
  for (const auto& [key, tensor] : tensors()) copies.set(key, clone(tensor));
  return copies;
}

void Ema::load_state_dict(const StateDict& state) {
  const char* op = "Ema::load_state_dict";
  const Bookkeeping bookkeeping;
  const StateDict own = tensors();
  require_same_keys(op, own, state);
  for (const auto& [key, tensor] : own) require_fits(op, key, state.at(key), tensor.dtype());
  for (const auto& [key, tensor] : own) tensor.copy_(state.at(key));
}

}  // namespace mantissa::optim
