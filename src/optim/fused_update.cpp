// SGD and Adam update a whole group of parameters with one call. This gathers its operands, and launches it.
#include "fused_update.h"

#include "../autograd/ops/ops.h"
#include "../tensor/program/recorder.h"
#include "../tensor/weight_cast.h"
#include "gradients.h"
#include "moments.h"
#include "narrow_weights.h"
#include "sharding.h"

namespace mantissa::detail {

void FusedOptimizer::plan(const Tensor& schedule, const Tensor& apply, const GradientFactors& factors,
                          std::vector<FusedUpdate>& updates) {
  for (const Group& group : groups_) {
    const FusedRule how = rule(group.options);
    FusedUpdate update{{.name = name_.c_str(), .kind = how.update}};
    // The operands are listed in the order of kind::Update: first what all parameters share, then each one's own.
    auto hold = [&](Tensor tensor) { return &array_of(update.temporaries.emplace_back(std::move(tensor))); };
    update.out.reserve((group.last - group.first) * kind::Update::outputs_each);
    update.in.reserve(group.last - group.first + kind::Update::gradients);
    update.in = {hold(schedule.defined() ? group.learning_rate * schedule : group.learning_rate), array_if(apply),
                 array_if(factors.unscale), array_if(factors.clip)};
    for (std::size_t p = group.first; p < group.last; ++p) {
      if (!state_of(parameters_[p]).grad.defined()) continue;
      const Tensor weight =
          sharding_ ? update.temporaries.emplace_back(sharding_->own_part(parameters_[p])) : parameters_[p];
      const TensorState& parameter = state_of(weight);
      require_same_device(name_.c_str(), *update.in[kind::Update::learning_rate], parameter.array);
      update.in.push_back(&array_of(parameter.grad));
      update.out.push_back(&parameter.array);
      update.out.push_back(is_narrow(weight) ? hold(remainder_for_update(weight)) : nullptr);
      // Adam's two moments and its count of steps, which are zeros when they are first asked for.
      const bool is_adam = how.state[1] != nullptr;
      if (is_adam) fit_moments(state_[p], weight, how.moments);
      if (how.state[0]) slot(p, how.state[is_adam ? 2 : 0], is_adam);
      for (const char* name : {how.state[0], how.state[1], how.state[2], moment_scales_key}) {
        const auto found = name ? state_[p].find(name) : state_[p].end();
        update.out.push_back(found != state_[p].end() ? &array_of(found->second) : nullptr);
      }
      // If forward has cast this weight to 16 bits, the update writes that copy too, ready for the next step.
      const Array cast = recorder() || sharding_ || is_narrow(weight) ? Array() : writable_cast(parameter.array);
      update.out.push_back(cast.defined() ? hold(wrap(cast)) : nullptr);
      update.out.push_back(factors.unscale.defined() || factors.clip.defined() ? &array_of(parameter.grad) : nullptr);
    }
    if (!update.out.empty()) updates.push_back(std::move(update));
  }
}

void FusedUpdate::run() const {
  Call whole = call;
  whole.out = out;
  whole.in = in;
  launch(whole);
  for (std::size_t p = 0; p < kind::Update::parameters(in); ++p) {
    const Operands state = kind::Update::state_of(p, out);
    if (state[kind::Update::cast]) mark_cast_current(*state[kind::Update::weight]->storage());
  }
}

}  // namespace mantissa::detail
