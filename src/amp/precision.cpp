// The modes, and a Precision's own state.
#include <algorithm>
#include <cctype>

#include "policies.h"
#include "precision_state.h"
#include "recipes/recipe_policy.h"

namespace mantissa {

using namespace detail;

namespace {

const std::vector<Mode>& modes() {
  using enum DType;
  // It is never destroyed, so that static destructors may train.
  static const auto& table = *new std::vector<Mode>{
      {"fp64", {"64", "64-true"}, f64, f64, Feature::none},
      {"fp32", {"32", "32-true"}, f32, f32, Feature::none},
      {"tf32", {}, f32, f32, Feature::tf32},
      {"fp16-mixed", {"16", "fp16", "16-mixed", "amp_fp16"}, f32, f16, Feature::none},
      {"bf16-mixed", {"bf16", "amp_bf16"}, f32, bf16, Feature::bf16},
      {"fp16-true", {"16-true"}, f16, f16, Feature::none},
      {"bf16-true", {}, bf16, bf16, Feature::bf16},
      {"fp8-mixed", {"fp8", "amp_fp8", "transformer-engine"}, f32, bf16, Feature::fp8},
      {"fp8-block", {}, f32, bf16, Feature::bf16},  // these two add the recipe of their name to bf16-mixed
      {"nvfp4", {}, f32, bf16, Feature::bf16},
  };
  return table;
}

std::string in_lower_case(std::string name) {
  for (char& c : name) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return name;
}

const Mode& find_mode(const std::string& name) {
  const std::string lower = in_lower_case(name);
  for (const Mode& mode : modes()) {
    if (mode.name == lower || std::ranges::count(mode.aliases, lower) > 0) return mode;
  }
  auto with_aliases = [](const Mode& mode) {
    return mode.aliases.empty() ? mode.name : text(mode.name, " (", listed(mode.aliases), ")");
  };
  fail("Precision", "unknown mode \"", name, "\". The modes are: ", listed(modes(), with_aliases),
       "; and simulated ones: mxfp8, mxfp8-round-up, mxfp4, and eXmY for X exponent and Y mantissa bits");
}

}  // namespace

void PrecisionState::enter(const Mode& wanted) {
  mode = &wanted;
  // All options are checked in every mode, so that one set of them serves whichever mode is named.
  const auto fp8_state = std::make_shared<Fp8State>(options.fp8);
  fp8 = mode->needs == Feature::fp8 ? fp8_state : nullptr;
  name = options.recipe ? mode->name + " with a recipe" : mode->name;
  context = context_keeping(options.keep_f32);
  scaler = options.scaler;
  if (mode->activations == DType::f16 || (recipe() && recipe()->wants_loss_scale())) {
    if (!scaler) scaler.emplace();
  } else if (!options.recipe) {
    scaler.reset();
  }
}

amp::AutocastState PrecisionState::context_keeping(const std::vector<std::string>& places) const {
  const bool autocasts = size_of(mode->activations) == 2;
  const amp::AutocastOptions autocast{.dtype = autocasts ? mode->activations : DType::f16,
                                      .level = size_of(mode->weights) == 2 ? amp::Level::O2 : amp::Level::O1,
                                      .allow = options.allow,
                                      .deny = options.deny,
                                      .keep_f32 = places};
  const auto mixed = std::make_shared<AutocastPolicy>(autocast, fp8);  // which checks those options in every mode
  if (const std::optional<amp::Recipe> recipe = options.recipe ? options.recipe : recipe_named(mode->name))
    return AutocastAccess::make(std::make_shared<RecipePolicy>(*recipe, autocasts ? mixed : nullptr, places));
  if (autocasts) return AutocastAccess::make(mixed);
  if (mode->needs != Feature::tf32) return mode->weights == DType::f64 ? AutocastAccess::fp64() : amp::AutocastState();
  const auto tf32 = std::make_shared<Tf32Policy>();
  tf32->keep = keep_list(places);
  return AutocastAccess::make(tf32);
}

const RecipePolicy* PrecisionState::recipe() const {
  return dynamic_cast<const RecipePolicy*>(AutocastAccess::policy(context));
}

void PrecisionState::fit(const char* op, Device device) {
  const Backend& hardware = backend(device);
  if (hardware.has(mode->needs)) return;
  const std::string names =
      listed(modes(), [&](const Mode& other) { return hardware.has(other.needs) ? other.name : ""; });
  const std::string problem = text(hardware.describe(), " cannot run ", mode->name, ". It has ", names);
  if (!options.fall_back_to_fp32) fail(op, problem, ". Choose one of those, or pass {.fall_back_to_fp32 = true}");
  enter(find_mode("fp32"));
  for (const Tensor& tensor : held) prepare_weight(tensor, DType::f32, DType::f32, options);
  warn(text(op, ": ", problem, ". Falling back to fp32"));
}

void PrecisionState::warn_of_unused_options(const char* op, const std::vector<Tensor>& parameters) {
  if (!checked_keep_list) {
    std::set<const TensorState*> trained;
    for (const Tensor& parameter : parameters) {
      if (state_of(parameter).grad.defined()) trained.insert(&state_of(parameter));
    }
    warn_of_bypassed_pins([&](const Tensor& tensor) { return trained.contains(&state_of(tensor)); });
  }
  const Policy* policy = std::exchange(checked_keep_list, true) ? nullptr : AutocastAccess::policy(context);
  for (std::size_t i = 0; policy && policy->keep && i < policy->keep->names.size(); ++i) {
    if (!policy->keep->used[i])
      warn(text(op, ": no op of the first step is in \"", policy->keep->names[i], "\", which keep_f32 names"));
  }
  if (policy && recipe()) recipe()->warn_of_unused(op);
  // The second half of a step by hand may follow another optimizer's, which has taken the products.
  if (fp8 && !fp8->seen.any_product && !shared_verdict.has_been_used() && !std::exchange(warned_of_no_fp8, true)) {
    warn(text(op, ": no FP8 product ran, so this is bf16 training. FP8 covers `linear`, and not `matmul`"));
  }
}

bool PrecisionState::fits(const Tensor& parameter) const {
  return parameter.dtype() == mode->weights ||
         (array_of(parameter).storage()->is_excluded && size_of(parameter.dtype()) > size_of(mode->weights));
}

namespace amp {

Precision::Precision(const std::string& mode, const PrecisionOptions& options)
    : state_(std::make_shared<PrecisionState>(PrecisionState{options})) {
  const std::string lower = in_lower_case(mode);
  const std::optional<Recipe> named = recipe_named(lower);
  const bool is_simulated = named && named->all_products;
  const Mode& below = find_mode(is_simulated ? "fp32" : mode);
  const bool simulates = options.simulate != Simulation();
  if (simulates && (named || below.name != "fp32"))
    fail("Precision", "the formats of `simulate` run on top of fp32, but the mode is ", mode);
  if (simulates && options.recipe) fail("Precision", "takes `simulate` or `recipe`, but got both");
  if (options.recipe &&
      (named || below.needs == Feature::fp8 || (below.name != "fp32" && size_of(below.activations) > 2)))
    fail("Precision", "a recipe runs on top of fp32 or a 16-bit mode such as \"bf16\", but the mode is ", mode);

  if (is_simulated || simulates) state_->options.recipe = is_simulated ? named : for_all_products(options.simulate);
  state_->enter(below);
  if (is_simulated || simulates) state_->name = is_simulated ? lower : "simulated";
  if (!state_->scaler && options.scaler && options.scaler->is_enabled()) {
    fail("Precision", name(), " takes no scaler: its gradients have at least the range of f32. Only fp16 needs one");
  }
}

const std::string& Precision::name() const { return state_->name; }

DType Precision::compute_dtype() const { return state_->mode->activations; }

Autocast Precision::forward_context() const { return Autocast(state_->context); }

double Precision::scale() const { return state_->scaler ? state_->scaler->get_scale() : 1; }

StateDict Precision::state_dict() const {
  return state_->fp8 ? state_->fp8->state_dict() : state_->scaler ? state_->scaler->state_dict() : StateDict();
}

void Precision::load_state_dict(const StateDict& state) {
  const Bookkeeping bookkeeping;
  StateDict fp8;
  StateDict scaler;
  for (const auto& [key, tensor] : state) (key.starts_with("fp8.") ? fp8 : scaler).set(key, tensor);

  // Both parts are checked in every mode, so that a dict of something else is never just dropped.
  LossScale unused({.min_scale = 0x1p-126, .max_scale = 0x1p126});
  Fp8State no_fp8({});
  const bool uses_fp8 = state_->fp8 && state_->options.fp8.scaling == Fp8Scaling::delayed;
  const std::function<void()> load_fp8 = (uses_fp8 ? *state_->fp8 : no_fp8).prepare_load(fp8);
  LossScale* scale = state_->loss_scale();
  if (!scaler.empty()) (scale ? *scale : unused).load_state_dict(scaler);
  load_fp8();

  if (!scaler.empty() && !scale)
    warn(text("Precision::load_state_dict: ", name(), " has no use for the saved loss scale, so it is dropped"));
  if (!fp8.empty() && !uses_fp8)
    warn(text("Precision::load_state_dict: ", name(), " has no use for the saved FP8 histories, so they are dropped"));
}

}  // namespace amp
}  // namespace mantissa
