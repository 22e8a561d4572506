#include "sharding.h"

#include <algorithm>

#include "../autograd/ops/ops.h"
#include "../tensor/kernels.h"
#include "../tensor/program/recorder.h"
#include "fused_update.h"
#include "moments.h"
#include "narrow_weights.h"

namespace mantissa::detail {
namespace {

bool are_alike(const Sharding& a, const Sharding& b) { return a.owners == b.owners && a.unit == b.unit; }

/// Null unless all that there is of a weight's remainder is this rank's part.
const RemainderShard* only_shard(const Tensor& parameter) {
  const WeightState* weight = state_of(parameter).weight.get();
  return weight && !weight->remainder.defined() ? weight->shard.get() : nullptr;
}

}  // namespace

void OptimizerAccess::shard(optim::Optimizer& optimizer, const std::shared_ptr<Owners>& owners) {
  constexpr const char* op = "World::shard_optimizer";
  const auto* fused = dynamic_cast<FusedOptimizer*>(&optimizer);
  if (!fused) fail(op, optimizer.name_, " needs whole parameters: only SGD, Adam and AdamW can be sharded");
  if (optimizer.sharding_ && optimizer.sharding_->owners != owners) fail(op, "it is sharded in another World");
  std::ranges::for_each(optimizer.parameters_, Sharding::require_divisible);
  if (optimizer.sharding_ || !owners) return;

  const bool has_blocks = fused->rule({}).moments == optim::Moments::block8;
  const auto sharding = std::make_shared<Sharding>(owners, has_blocks ? moment_block : Sharding::smallest_unit);
  const Bookkeeping bookkeeping;
  std::vector<ParameterState> parts;
  for (std::size_t p = 0; p < optimizer.parameters_.size(); ++p) {
    for (auto& [name, part] : parts.emplace_back(sharding->own_part(optimizer.parameters_[p], optimizer.state_[p])))
      part = mantissa::clone(part);
  }
  optimizer.state_ = std::move(parts);
  optimizer.sharding_ = sharding;
  ++optimizer.revision_;
}

void Sharding::require_divisible(const Tensor& parameter) {
  if (const Array& array = array_of(parameter); !array.is_contiguous())
    fail("World::shard_optimizer", "the parameter ", array, " is a view with gaps: wrap it in parameter()");
}

Tensor Sharding::own_part(const Tensor& parameter) const {
  const TensorState& whole = state_of(parameter);
  const Parts parts = parts_of(parameter);
  auto part_of = [&](const Tensor& tensor) { return wrap(parts.within(contiguous(array_of(tensor)), owners->rank)); };
  Tensor part = part_of(parameter);
  if (whole.grad.defined()) state_of(part).grad = part_of(whole.grad);
  if (!is_narrow(parameter)) return part;

  WeightState& weight = weight_state(parameter);
  WeightState& own = weight_state(part);
  own.remainder_dtype = weight.remainder_dtype;
  own.rounds_at_random = weight.rounds_at_random;
  if (weight.rounds_at_random) return part;
  const Unrecorded at_once;
  if (weight.shard && are_alike(*weight.shard->sharding, *this)) own.remainder = weight.shard->remainder;
  const Tensor remainder = remainder_for_update(part);
  // `setup`, `join` and a load leave a whole remainder, of which the part is all that stays.
  if (weight.remainder.defined()) remainder.copy_(part_of(weight.remainder).to(remainder.device()));
  weight.shard = std::make_shared<RemainderShard>(RemainderShard{shared_from_this(), remainder});
  weight.remainder = {};
  if (Recorder* recording = at_once.previous()) {
    recording->guard(&weight, [weak = std::weak_ptr(Access::state(parameter))] {
      const std::shared_ptr<TensorState> state = weak.lock();
      return state && !state->weight->remainder.defined();
    });
  }
  return part;
}

/// The scales of 8-bit moments go with their blocks, and a count of steps is that of the last rank, which always has a
/// part to update.
Parts Sharding::parts_of(const Tensor& parameter, const std::string& name) const {
  const Parts parts = parts_of(parameter);
  if (name == moment_scales_key)
    return {2 * ceil_div(parts.count, moment_block), 2 * parts.each / moment_block, parts.ranks};
  return name == "step" ? Parts{1, 0, parts.ranks} : parts;
}

ParameterState Sharding::own_part(const Tensor& parameter, const ParameterState& whole) const {
  ParameterState state;
  for (const auto& [name, tensor] : whole) state.emplace(name, tensor.detach());
  if (has_block_moments(state) && unit % moment_block != 0) fit_moments(state, parameter, optim::Moments::f32);
  for (auto& [name, tensor] : state) {
    if (name == "step") continue;
    tensor = wrap(parts_of(parameter, name).within(contiguous(array_of(tensor)), owners->rank));
    if (name == moment_scales_key) tensor = reshape(tensor, {tensor.numel() / 2, 2});
  }
  return state;
}

ParameterState Sharding::assembled(const Tensor& parameter, const ParameterState& own) const {
  std::string description = text(array_of(parameter), unit);
  ParameterState state;
  for (const auto& [name, part] : own) {
    const Parts parts = parts_of(parameter, name);
    const Shape shape = name == "step"              ? Shape{}
                        : name == moment_scales_key ? Shape{parts.count / 2, 2}
                                                    : parameter.shape();
    const Array whole(shape, part.dtype(), Device::cpu());
    const Array place = parts.within(whole, owners->rank);
    if (place.numel() > 0) array_of(part).to_host(place.data());
    state.emplace(name, wrap(whole));
    description += text(name, part.dtype());
  }
  owners->assemble(description);
  for (const auto& [name, whole] : state) owners->gather_parts(array_of(whole), parts_of(parameter, name));
  return state;
}

Tensor assembled_value(const Tensor& parameter) {
  if (!only_shard(parameter)) return precise_value(parameter);
  const Bookkeeping bookkeeping;
  const std::shared_ptr<const Sharding> sharding = only_shard(parameter)->sharding;
  const Tensor part = precise_value(sharding->own_part(parameter)).to(DType::f32);
  return sharding->assembled(parameter, {{"master", part}}).at("master").to(parameter.device());
}

void fit_remainder(const Tensor& parameter, const Sharding* sharding) {
  WeightState* weight = state_of(parameter).weight.get();
  if (!weight || !weight->shard || (sharding && are_alike(*weight->shard->sharding, *sharding))) return;
  if (only_shard(parameter)) keep_remainder(parameter, assembled_value(parameter));
  weight->shard = {};
}

Tensor held_remainder(const Tensor& parameter) {
  return only_shard(parameter) ? only_shard(parameter)->remainder : weight_state(parameter).remainder;
}

void overwrite_remainder(const Tensor& parameter, const Tensor& value) {
  if (weight_state(parameter).remainder.defined()) keep_remainder(parameter, value);
  if (!only_shard(parameter)) return;
  const std::shared_ptr<const Sharding> sharding = only_shard(parameter)->sharding;
  keep_remainder(sharding->own_part(parameter),
                 wrap(sharding->parts_of(parameter).within(array_of(value), sharding->owners->rank)));
}

}  // namespace mantissa::detail
