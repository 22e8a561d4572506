// The modes, and what a Precision does outside a step.
#include <algorithm>
#include <cctype>

#include "policies.h"
#include "precision_state.h"

namespace mantissa::amp {

using namespace detail;

namespace {

const Mode& find_mode(const std::string& name) {
  static const std::vector<Mode> modes = {
      {"fp64", {"64", "64-true"}, DType::f64, DType::f64},
      {"fp32", {"32", "32-true"}, DType::f32, DType::f32},
      {"fp16-mixed", {"16", "fp16", "16-mixed", "amp_fp16"}, DType::f32, DType::f16},
      {"bf16-mixed", {"bf16", "amp_bf16"}, DType::f32, DType::bf16},
  };
  std::string lower = name;
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  std::string names;
  for (const Mode& mode : modes) {
    if (mode.name == lower || std::ranges::count(mode.aliases, lower) > 0) return mode;
    names += text(names.empty() ? "" : ", ", mode.name);
    for (const std::string& alias : mode.aliases) names += text(&alias == mode.aliases.data() ? " (" : ", ", alias);
    if (!mode.aliases.empty()) names += ")";
  }
  fail("Precision", "unknown mode \"", name, "\". The modes are: ", names);
}

}  // namespace

Precision::Precision(const std::string& name, const PrecisionOptions& options)
    : state_(std::make_shared<PrecisionState>(PrecisionState{find_mode(name)})) {
  const Mode& mode = state_->mode;
  const bool autocasts = size_of(mode.products) == 2;
  // The lists are checked in every mode, so that one set of options serves whichever mode is named.
  auto policy = std::make_shared<AutocastPolicy>(
      AutocastOptions{.dtype = autocasts ? mode.products : DType::f16, .allow = options.allow, .deny = options.deny});
  if (autocasts) state_->context = AutocastAccess::make(std::move(policy));
  if (mode.products == DType::f64) state_->context = AutocastAccess::fp64();

  if (mode.products == DType::f16) {
    state_->scaler = options.scaler.value_or(GradScaler());
  } else if (options.scaler && options.scaler->is_enabled()) {
    fail("Precision", mode.name, " takes no scaler: its gradients have at least the range of f32. Only fp16 needs one");
  }
}

const std::string& Precision::name() const { return state_->mode.name; }

void Precision::setup(nn::Module& model) {
  std::vector<Tensor> tensors = model.parameters();
  for (const auto& [name, buffer] : model.named_buffers()) tensors.push_back(buffer);
  setup(tensors);
}

void Precision::setup(const std::vector<Tensor>& parameters) {
  for (const Tensor& tensor : parameters) {
    const TensorState& state = state_of(tensor, "Precision::setup");
    if (state.entry && !state.entry->is_leaf()) {
      fail("Precision::setup", "this ", state.array, " is the result of ", state.entry->name, ", not a parameter");
    }
  }
  for (const Tensor& tensor : parameters) {
    if (is_floating(tensor.dtype())) convert_in_place(tensor, state_->mode.weights, tensor.device());
  }
}

Autocast Precision::forward_context() const { return Autocast(state_->context); }

double Precision::scale() const { return state_->scaler ? state_->scaler->get_scale() : 1; }

StateDict Precision::state_dict() const { return state_->scaler ? state_->scaler->state_dict() : StateDict(); }

void Precision::load_state_dict(const StateDict& state) {
  if (state.empty()) return;  // it was saved in a mode with no state, so this one starts afresh
  if (LossScale* scale = state_->loss_scale()) return scale->load_state_dict(state);
  warn(text("Precision::load_state_dict: ", name(), " has no loss scale, so the saved one is dropped"));
}

}  // namespace mantissa::amp
