#include "ema.h"

#include "../autograd/loading.h"
#include "../autograd/ops/ops.h"
#include "../tensor/kernels.h"
#include "../tensor/program/recorder.h"
#include "checks.h"
#include "narrow_weights.h"

namespace mantissa::optim {

using namespace detail;

Ema::Ema(const Optimizer& optimizer, double decay)
    : decay_(decay), parameters_(optimizer.parameters()), steps_(optimizer.steps_) {
  require_fraction("Ema", "decay", decay);
  const Bookkeeping bookkeeping;
  steps_seen_ = clone(steps_);
  for (const Tensor& parameter : parameters_)
    averages_.push_back(clone(precise_value(parameter).to(compute_type(parameter.dtype()))));
}

void Ema::update() {
  refuse_in_recording("Ema::update", "an update of the averages", "call it between steps");
  if (*is_swapped_) fail("Ema::update", "the parameters hold the averages: end the scope of swap_in first");
  const Bookkeeping bookkeeping;
  convert_in_place(steps_seen_, DType::f64, steps_.device());
  const Tensor has_stepped = steps_ != steps_seen_;
  for (std::size_t p = 0; p < parameters_.size(); ++p) {
    const Tensor &parameter = parameters_[p], &average = averages_[p];
    convert_in_place(average, promote_types(average.dtype(), parameter.dtype()), parameter.device());
    average += where(has_stepped.to(parameter.device()), (1 - decay_) * (precise_value(parameter) - average), 0.0);
  }
  steps_seen_.copy_(steps_);
}

// A master counts only while it rounds to its weight, so it is passed over meanwhile, and counts again afterwards.
Ema::Swap::Swap(const Ema& ema) : parameters_(ema.parameters_), is_swapped_(ema.is_swapped_) {
  refuse_in_recording("Ema::swap_in", "a swap of the weights", "swap around the call");
  if (*is_swapped_) fail("Ema::swap_in", "the parameters already hold the averages");
  const Bookkeeping bookkeeping;
  std::vector<Tensor> averages;
  for (std::size_t p = 0; p < parameters_.size(); ++p) {
    own_values_.push_back(clone(parameters_[p].detach()));
    averages.push_back(ema.averages_[p].to(parameters_[p].device()));
  }
  for (std::size_t p = 0; p < parameters_.size(); ++p) parameters_[p].copy_(averages[p]);
  *is_swapped_ = true;
}

Ema::Swap::~Swap() {
  *is_swapped_ = false;
  const Bookkeeping bookkeeping;
  try {
    for (std::size_t p = 0; p < parameters_.size(); ++p) parameters_[p].copy_(own_values_[p]);
  } catch (const std::exception& error) {
    warn(text("Ema: the parameters could not get their values back: ", error.what()));
  }
}

StateDict Ema::tensors() const {
  StateDict all{{"step_count", steps_seen_}};
  for (std::size_t p = 0; p < averages_.size(); ++p) all.set(text("average.", p), averages_[p]);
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
