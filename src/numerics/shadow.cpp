#include "shadow.h"

#include <algorithm>
#include <list>

#include "../optim/narrow_weights.h"
#include "../tensor/kernels.h"
#include "tally.h"

namespace mantissa::detail {
namespace {

/// A copy of up to 8192 evenly spaced values. An odd step does not keep to some columns of a matrix.
Array sample_of(const Array& array) {
  const std::int64_t step = (array.numel() / 8192 + 1) | 1;
  return clone(doubles_on_host(array.reshaped({array.numel()}).sliced(0, 0, ceil_div(array.numel(), step), step)));
}

}  // namespace

Array Shadow::unrounded(const Array& array) const {
  for (const auto& [narrow, wide] : wide_) {
    if (narrow.lock() == array.storage()) return array.rebased(wide, DType::f32);
  }
  return array;
}

std::optional<double> Shadow::update_lost(std::size_t parameter) const {
  const Updates& seen = updates_[parameter];
  return seen.count > 0 ? std::optional(std::clamp(seen.shortfalls / seen.count, 0.0, 1.0)) : std::nullopt;
}

void Shadow::expect_updates() {
  derived_.clear();
  by_storage_.clear();
  for (const auto& [name, tensor] : parameters_)
    by_storage_.emplace(array_of(tensor).storage().get(), by_storage_.size());
}

void Shadow::intercept(const Call& call, Backend& device) {
  const bool is_observed = thread_state().observer != nullptr;
  const bool is_forward = thread_state().grad_enabled && thread_state().policy;
  const Bookkeeping bookkeeping;
  const auto* map = call.as<kind::Map>();
  const bool in_place = map && call.in[0] && call.in[0]->storage() == call.out[0]->storage();
  std::vector<Trial> trials;
  if (in_place || (map && map->variant == 0 && is_observed && !is_forward)) follow_map(call, trials);
  if (call.as<kind::Update>()) {
    for (std::size_t i = 0; i < kind::Update::parameters(call.in); ++i) try_update(call, i, trials);
  } else if (!in_place && is_observed && traits_of(call).has_free_dtypes) {
    run_wide(call);
  }
  pass(call, device);

  for (const auto& [parameter, before, exact, written] : trials) {
    const Array after = written ? sample_of(*written) : precise_sample(parameter);
    double wanted = 0;  // the exact change times itself, and times the change that was made
    double made = 0;
    for (std::int64_t i = 0; i < after.numel(); ++i) {
      const double change = exact.data<double>()[i] - before.data<double>()[i];
      wanted += change * change;
      made += change * (after.data<double>()[i] - before.data<double>()[i]);
    }
    if (!std::isfinite(made / wanted)) continue;
    const bool is_copy = map && map->is_copy();
    updates_[parameter].is_one_copy = ++updates_[parameter].count == 1 && is_copy;
    updates_[parameter].shortfalls += 1 - made / wanted;
  }
}

void Shadow::run_wide(const Call& call) {
  auto is_rounded = [](const Array* out) {
    return out && is_floating(out->dtype()) && size_of(out->dtype()) < 4 &&
           static_cast<std::size_t>(out->bytes()) == out->storage()->bytes;
  };
  if (std::ranges::none_of(call.out, is_rounded)) return;
  std::vector<Array> copies(call.out.size());
  std::vector<const Array*> out(call.out.size());
  for (std::size_t i = 0; i < out.size(); ++i) {
    if (!call.out[i]) continue;
    const Array& real = *call.out[i];
    const DType dtype = is_rounded(&real) ? DType::f32 : real.dtype();
    const Array room({static_cast<std::int64_t>(real.storage()->bytes) / size_of(real.dtype())}, dtype, real.device());
    out[i] = &(copies[i] = real.rebased(room.storage(), dtype));
    if (is_rounded(&real)) wide_.emplace_back(real.storage(), room.storage());
  }
  Call wide = call;
  wide.out = out;
  const Scoped unprofiled(innermost(), nullptr);
  launch(wide);
}

const Tensor& Shadow::parameter_at(std::size_t index) const {
  return std::next(parameters_.begin(), static_cast<std::ptrdiff_t>(index))->second;
}

Array Shadow::precise_sample(std::size_t parameter) const {
  return sample_of(array_of(precise_value(parameter_at(parameter))));
}

/// The parameter that this array is, or else the only one that it can be a part of.
std::optional<std::size_t> Shadow::parameter_in(const Array& array) const {
  const auto [first, end] = by_storage_.equal_range(array.storage().get());
  for (auto each = first; each != end; ++each) {
    const Array& whole = array_of(parameter_at(each->second));
    if (whole.is_same_view(array) || (whole.storage() == array.storage() && whole.covers_storage()))
      return each->second;
  }
  return {};
}

const Shadow::Derived* Shadow::derived_in(const Array& array) const {
  const auto found = derived_.find(array.storage());
  const bool is_current = found != derived_.end() && found->second.version == array.storage()->version;
  return is_current && array.is_contiguous() && array.covers_storage() ? &found->second : nullptr;
}

/// Runs an elementwise op in f64 too, if it reads a parameter or what came of one. Where the result goes back into that
/// same parameter, it is an update by hand.
void Shadow::follow_map(const Call& call, std::vector<Trial>& trials) {
  const Array& out = *call.out[0];
  if (out.numel() == 0 || !is_floating(out.dtype())) return;
  Derived result{.exact = {}, .sources = {}, .version = out.storage()->version + 1};
  Array samples[slot_count];
  for (std::size_t i = 0; i < call.in.size(); ++i) {
    const Array* in = call.in[i];
    if (!in || in->numel() != out.numel()) continue;
    if (const std::optional<std::size_t> parameter = parameter_in(*in)) {
      result.sources.emplace(*parameter, in->storage()->version);
    } else if (const Derived* derived = derived_in(*in)) {
      result.sources.insert(derived->sources.begin(), derived->sources.end());
      samples[i] = derived->exact;
    }
  }

  const std::optional<std::size_t> target = parameter_in(out);
  if (target) {
    const auto source = result.sources.find(*target);
    if (source == result.sources.end() || source->second != out.storage()->version) {
      // The values come from elsewhere, such as the user's own master copy. That may have been made from the parameter
      // just before its first update, but it keeps what the parameter rounds away.
      if (updates_[*target].is_one_copy) updates_[*target] = {};
      return;
    }
  } else if (result.sources.empty() || !out.is_contiguous() || !out.covers_storage()) {
    return;
  }

  const kind::Map& map = *call.as<kind::Map>();
  MapInputs inputs{.scalars = map.scalars};
  for (std::size_t i = 0; i < call.in.size(); ++i) {
    if (call.in[i] && !samples[i].defined()) samples[i] = sample_of(call.in[i]->expanded(out.shape()));
    inputs.arrays[i] = if_defined(samples[i]);
    if (inputs.arrays[i] && !result.exact.defined())
      result.exact = Array(samples[i].shape(), DType::f64, Device::cpu());
  }
  map_into(result.exact, map.op, map.variant, DType::f64, inputs);
  if (target) return trials.push_back({*target, sample_of(out), result.exact, &out});
  std::erase_if(derived_, [](const auto& each) { return each.first.expired(); });
  derived_[out.storage()] = std::move(result);
}

/// Runs an optimizer's update in f64 too, if it is that of one of our parameters.
void Shadow::try_update(const Call& call, std::size_t index, std::vector<Trial>& trials) const {
  using Update = kind::Update;
  const Operands state = Update::state_of(index, call.out);
  const Array& weight = *state[Update::weight];
  const auto found =
      std::ranges::find_if(parameters_, [&](const auto& named) { return array_of(named.second).is_same_view(weight); });
  if (found == parameters_.end() || weight_state(found->second).shard) return;
  if (remainder_kind(state[Update::remainder]) == Remainder::random_key) return;
  if (state[Update::moment_scales]) return;  // a sample of 8-bit moments would part them from their blocks' scales
  const std::size_t parameter = std::distance(parameters_.begin(), found);
  const Array before = precise_sample(parameter);
  const Array exact = clone(before);

  std::list<Array> samples;
  auto sample = [&](const Array* array) { return array ? &samples.emplace_back(sample_of(*array)) : nullptr; };
  const Array* apply = call.in[Update::apply];
  if (apply) apply = &samples.emplace_back(transfer(*apply, Device::cpu()));
  const Array* gradient = sample(call.in[Update::gradients + index]);
  launch({call.name,
          call.kind,
          call.compute,
          {&exact, nullptr, sample(state[Update::first_moment]), sample(state[Update::second_moment]),
           sample(state[Update::step_count]), nullptr, nullptr, gradient},
          {sample(call.in[Update::learning_rate]), apply, sample(call.in[Update::unscale]),
           sample(call.in[Update::clip]), gradient}});
  trials.push_back({parameter, before, exact});
}

}  // namespace mantissa::detail
