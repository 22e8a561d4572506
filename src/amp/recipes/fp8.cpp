#include "fp8.h"

#include <algorithm>
#include <numeric>

#include "../../autograd/observer.h"
#include "../../autograd/ops/creation.h"
#include "../../autograd/ops/ops.h"
#include "../../optim/checks.h"
#include "../../tensor/kernels.h"
#include "../../tensor/program/recorder.h"

namespace mantissa::detail {

/// One use of a layer. It keeps what its forward pass saw until its backward runs.
class Fp8State::Use final : public Quantizer {
 public:
  Use(std::shared_ptr<Fp8State> state, Layer* layer) : state_(std::move(state)), layer_(layer) {}

  Quantized quantize(Role role, const Array& values, std::int64_t /*axis*/, const Extras& extras) override {
    // A derivative that the loss is built from, as in a differential equation, is nothing like the loss's gradient in
    // size, so it has no use for that history.
    const bool is_inner = role == Role::gradient && !state_->collecting;
    Observer* observer = observing();
    const Bookkeeping bookkeeping;
    const std::lock_guard lock(state_->mutex_);
    Tensor& scale = scales_[static_cast<int>(role)];
    Layer* layer = is_inner ? nullptr : layer_;
    const bool is_new = role == Role::gradient || !scale.defined();
    const Scaling scaling = is_new ? state_->choose_scale(layer, role) : Scaling{scale};
    Quantized result = room_for(values, state_->format(role), extras);
    const Array used({}, DType::f32, values.device()), range({2}, DType::f64, values.device());
    const FloatInfo limits = finfo(result.codes.dtype());
    launch({"quantize",
            kind::Quantize{limits.max, state_->target(role) / scaling.headroom},
            DType::f32,
            {&result.codes, &used, &result.step, &range, if_defined(result.by_columns), if_defined(result.column_sums)},
            {&values, array_if(scaling.scale), array_if(scaling.history)}});
    scale = wrap(used);
    ranges_[static_cast<int>(role)] = wrap(range);
    Seen& so_far = state_->seen;
    if (is_new && so_far.next_repeat > so_far.repeats.size()) so_far.repeats.push_back({layer, role, scale});
    if (role == Role::gradient && state_->collecting) report();
    if (observer) observer->quantizes(role, array_of(wrap(values) * scale), text(result.codes.dtype()), limits);
    return result;
  }

 private:
  /// The CPU's products read codes either way, but those of cuBLASLt need both operands to run along the sum.
  static Quantized room_for(const Array& values, DType format, const Extras& extras) {
    const Device device = values.device();
    Quantized room{Array(values.shape(), format, device), Array({}, DType::f32, device)};
    if (!device.is_cuda()) return room;
    if (extras.by_columns) room.by_columns = with_axis_order({1, 2}, values.shape(), format, device);
    if (extras.column_sums && values.numel() > 0 && values.shape()[1] <= kind::Quantize::most_summed)
      room.column_sums = Array({values.shape()[1]}, *extras.column_sums, device);
    return room;
  }

  void report() {
    Seen& step = state_->seen;
    for (std::size_t role = 0; role < ranges_.size(); ++role) {
      const Tensor range = std::exchange(ranges_[role], {});
      if (!range.defined()) continue;  // an earlier backward has reported it
      constexpr std::size_t most_counts = 1024;
      if (step.saturated.size() == most_counts) state_->saturated();
      step.saturated.push_back(range[1]);
      if (!layer_ || step.evaluations > 1) continue;
      Tensor& amax = state_->amaxes_of(layer_)[role];
      amax = amax.defined() ? maximum(amax, range[0]) : range[0];
    }
  }

  std::shared_ptr<Fp8State> state_;
  Layer* layer_;
  std::array<Tensor, 3> scales_;
  std::array<Tensor, 3> ranges_;  // {amax, saturated}
};

Fp8State::Fp8State(const amp::Fp8Options& options) : options_(options) {
  require_at_least("Precision", "fp8.history", options.history, 1);
  if (options.margin < 0 || options.margin > 30)
    fail("Precision", "fp8.margin must be from 0 to 30, but is ", options.margin);
}

DType Fp8State::format(Role role) const {
  return role == Role::gradient && options_.format == amp::Fp8Format::hybrid ? DType::f8e5m2 : DType::f8e4m3;
}

void Fp8State::bind(const std::string& name, const Tensor& weight) {
  const std::lock_guard lock(mutex_);
  if (options_.scaling == amp::Fp8Scaling::current || bound_.contains(&state_of(weight))) return;
  std::string unique = name;  // two models may have parameters of one name
  for (int copy = 2; names_.contains(unique); ++copy) unique = text(name, "#", copy);
  // All that can run out of memory comes before the first change that counts.
  std::set<const TensorState*> state{&state_of(weight)};
  std::set<std::string> taken{unique};
  by_storage_.emplace(array_of(weight).storage().get(), weights_.size());
  weights_.emplace_back(unique, weight);
  bound_.merge(state);
  names_.merge(taken);
}

void Fp8State::unbind_all() {
  const std::lock_guard lock(mutex_);
  weights_.clear();
  bound_.clear();
  names_.clear();
  by_storage_.clear();
  for (auto& [name, layer] : layers_) layer = {};  // a graph may still point to the slot
}

Fp8State::Layer* Fp8State::layer_of(const Tensor& weight) {
  const Storage* storage = array_of(weight).storage().get();  // a view of a weight shares its state
  auto is_this = [&](const auto& bound) { return array_of(bound.second).storage().get() == storage; };
  const auto known = by_storage_.find(storage);
  std::size_t index = known == by_storage_.end() ? weights_.size() : known->second;
  if (index >= weights_.size() || !is_this(weights_[index])) {
    index = std::ranges::find_if(weights_, is_this) - weights_.begin();
    if (index == weights_.size()) return nullptr;
    by_storage_[storage] = index;
  }
  const auto& [name, bound] = weights_[index];
  refresh(layers_[name], bound);
  return &layers_[name];
}

void Fp8State::refresh(Layer& layer, const Tensor& weight) const {
  const std::uint64_t loads = weight_state(weight).loads;
  const Unrecorded at_once;
  if (Recorder* recording = at_once.previous()) {
    recording->guard(&layer, [weak = std::weak_ptr(Access::state(weight)), loads] {
      const std::shared_ptr<TensorState> state = weak.lock();
      return state && state->weight->loads == loads;
    });
  }
  if (!layer.history.defined() || layer.loads.value_or(loads) != loads) {       // other weights need other scales
    layer = {zeros({3, options_.history}, DType::f32), ones({3}, DType::f32)};  // both, or if memory runs out neither
  }
  layer.loads = loads;
  convert_in_place(layer.history, DType::f32, weight.device());
  convert_in_place(layer.scale, DType::f32, weight.device());
}

std::shared_ptr<Quantizer> Fp8State::quantizer(const Tensor& weight) {
  const std::lock_guard lock(mutex_);
  seen.any_product = true;
  return std::make_shared<Use>(shared_from_this(), layer_of(weight));
}

double Fp8State::target(Role role) const { return finfo(format(role)).max / power_of_two(options_.margin); }

Fp8State::Scaling Fp8State::choose_scale(Layer* layer, Role role) {
  if (seen.evaluations > 0) {
    const std::size_t place = seen.next_repeat++;
    if (place < seen.repeats.size() && seen.repeats[place].layer == layer && seen.repeats[place].role == role)
      return {seen.repeats[place].scale};
    // Scales that must serve a whole line search are made for this step, and leave the operands room to grow.
    return {.headroom = 16};
  }
  if (!layer || !layer->history.defined()) return {};
  const auto row = static_cast<std::int64_t>(role);
  return {layer->scale[row], layer->history[row]};
}

Tensor Fp8State::saturated() {
  if (seen.saturated.empty()) return {};
  const Bookkeeping bookkeeping;
  seen.saturated = {std::accumulate(seen.saturated.begin() + 1, seen.saturated.end(), seen.saturated[0])};
  return seen.saturated[0];
}

void Fp8State::repeat_scales() {
  ++seen.evaluations;
  seen.next_repeat = 0;
}

void Fp8State::commit(const Tensor& apply) {
  std::vector<const Array*> out, in{&array_of(apply)};
  for (const auto& [layer, amaxes] : seen.amaxes) {
    if (!layer->history.defined()) continue;  // it has been reset since
    out.insert(out.end(), {&array_of(layer->history), &array_of(layer->scale)});
    for (const Tensor& amax : amaxes) in.push_back(&array_of(amax));
  }
  const kind::UpdateScales update{{target(Role::input), target(Role::weight), target(Role::gradient)},
                                  options_.amax == amp::AmaxRule::max};
  if (!out.empty()) launch({"update_fp8_scales", update, DType::f32, out, in});
  discard();
}

bool Fp8State::has_history(std::size_t weight) const {
  const auto layer = layers_.find(weights_[weight].first);
  return layer != layers_.end() && layer->second.history.defined();
}

std::array<Tensor, 3>& Fp8State::seen_amaxes(std::size_t weight) {
  seen.any_product = true;
  return amaxes_of(layer_of(weights_[weight].second));
}

std::array<Tensor, 3>& Fp8State::amaxes_of(Layer* layer) {
  const auto known = std::ranges::find(seen.amaxes, layer, [](const auto& each) { return each.first; });
  return (known != seen.amaxes.end() ? known : seen.amaxes.insert(known, {layer, {}}))->second;
}

void Fp8State::forget_pending() {
  const std::lock_guard lock(mutex_);
  seen.amaxes.clear();
  seen.saturated.clear();
}

void Fp8State::discard() {
  const std::lock_guard lock(mutex_);
  seen = {};
}

StateDict Fp8State::state_dict() const {
  const std::lock_guard lock(mutex_);
  StateDict state;
  for (auto [name, layer] : layers_) {
    if (!layer.history.defined()) continue;
    for (const auto& [bound_name, weight] : weights_) {
      if (bound_name == name) refresh(layer, weight);
    }
    state.set("fp8." + name + ".amax_history", clone(layer.history));
    state.set("fp8." + name + ".scale", clone(layer.scale));
  }
  return state;
}

std::function<void()> Fp8State::prepare_load(const StateDict& state) {
  const char* op = "Precision::load_state_dict";
  std::map<std::string, Layer> loaded;
  StateDict wanted;
  for (const auto& [key, tensor] : state) {
    const std::string name = key.substr(4, key.rfind('.') - 4);
    wanted.set("fp8." + name + ".scale", zeros({3}));
    if (!wanted.contains("fp8." + name + ".amax_history")) wanted.set("fp8." + name + ".amax_history", zeros({3, 1}));
    if (key.ends_with(".amax_history") && tensor.dim() == 2 && tensor.size(0) == 3) wanted.set(key, tensor);
    loaded[name];
  }
  require_same_keys(op, wanted, state);
  for (auto& [name, layer] : loaded) {
    // A history of another length keeps its newest entries.
    const Tensor history =
        slice(state.at("fp8." + name + ".amax_history").detach(), 1, 0, options_.history).to(DType::f32);
    layer.history = clone(pad(history, {0, options_.history - history.size(1)}));
    layer.scale = clone(state.at("fp8." + name + ".scale").detach().to(DType::f32));
    if (all(isfinite(history) && history >= 0).item() == 0 ||
        all(layer.scale >= 0x1p-126 && layer.scale <= 0x1p126).item() == 0) {
      fail(op, "the amaxes of fp8.", name, " must be finite and not negative, and its scales finite and positive");
    }
  }
  return [this, loaded] {
    const std::lock_guard lock(mutex_);
    seen = {};
    for (auto& [name, layer] : layers_) layer = {};
    for (const auto& [name, layer] : loaded) layers_[name] = layer;
  };
}

}  // namespace mantissa::detail
