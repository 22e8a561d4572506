// The scopes that install a policy, and their options. autocast_rule.cpp has what autocast then decides.
#include <algorithm>
#include <ostream>

#include "policies.h"
#include "recipes/recipe_policy.h"

namespace mantissa {

using namespace detail;
using amp::Level;

struct detail::EnteredPlace {
  explicit EnteredPlace(std::string name = "") : label{std::move(name), {}} {}

  Label label;
  Place place{&label};
  AtPlace here{&place};
};

std::shared_ptr<const KeepList> detail::keep_list(const std::vector<std::string>& names) {
  return names.empty() ? nullptr : std::make_shared<KeepList>(names);
}

AutocastPolicy::AutocastPolicy(amp::AutocastOptions options, std::shared_ptr<Fp8State> fp8)
    : options_(std::move(options)), fp8_(std::move(fp8)) {
  keep = keep_list(options_.keep_f32);
  if (options_.dtype != DType::f16 && options_.dtype != DType::bf16) {
    fail("Autocast", "the dtype must be f16 or bf16, but is ", options_.dtype);
  }
  for (const auto* list : {&options_.allow, &options_.deny}) {
    for (const std::string& name : *list) {
      std::vector<std::string_view> known = op_names();
      if (std::ranges::find(known, name) == known.end()) {
        std::ranges::sort(known);
        fail("Autocast", "no op with a class is named \"", name, "\". The names are: ", listed(known));
      }
      if (std::ranges::count(options_.allow, name) > 0 && std::ranges::count(options_.deny, name) > 0) {
        fail("Autocast", "\"", name, "\" is in both allow and deny");
      }
    }
  }
}

namespace amp {

AutocastOptions AutocastState::options() const {
  const auto* recipe = dynamic_cast<const RecipePolicy*>(policy_.get());
  const auto* policy = recipe ? recipe->autocast() : dynamic_cast<const AutocastPolicy*>(policy_.get());
  return policy ? policy->options() : AutocastOptions{.enabled = false};
}

bool AutocastState::is_fp64() const { return default_dtype_ == DType::f64; }

AutocastState autocast_state() { return AutocastAccess::make(current_policy(), thread_state().default_dtype); }

std::string to_string(const AutocastState& state) {
  if (state.is_fp64()) return "fp64";
  const Policy* policy = AutocastAccess::policy(state);
  if (const auto* fixed = dynamic_cast<const FixedPolicy*>(policy)) return text("pinned to ", fixed->dtype());
  if (dynamic_cast<const Tf32Policy*>(policy)) return "tf32";
  const auto* recipe = dynamic_cast<const RecipePolicy*>(policy);
  if (recipe && !recipe->autocast()) return "simulated: " + recipe->describe();
  const AutocastOptions options = state.options();
  if (!options.enabled) return "autocast off";
  const char* level = options.level == Level::O0   ? "O0"
                      : options.level == Level::OD ? "OD"
                      : options.level == Level::O1 ? "O1"
                                                   : "O2";
  std::string result = text("autocast ", options.dtype, " ", level, options.promote ? "" : " without promotion");
  if (recipe) result += "; " + recipe->describe();
  if (!recipe && static_cast<const AutocastPolicy*>(policy)->has_fp8()) result += "; linear in FP8";
  if (!options.allow.empty()) result += "; allow " + listed(options.allow);
  if (!options.deny.empty()) result += "; deny " + listed(options.deny);
  if (!options.keep_f32.empty()) result += "; f32 in " + listed(options.keep_f32);
  return result;
}

std::ostream& operator<<(std::ostream& out, const AutocastState& state) { return out << to_string(state); }

Autocast::Autocast(const AutocastOptions& options)
    : state_(AutocastAccess::make(std::make_shared<AutocastPolicy>(options))) {
  // Autocast never touches f64, and in fp64 mode everything is f64.
  if (AutocastState outer = autocast_state(); outer.is_fp64()) state_ = std::move(outer);
  enter();
}

void Autocast::enter() {
  // The numbers in a list of ops count from here.
  if (const Policy* policy = AutocastAccess::policy(state_); policy && policy->keep) {
    place_ = std::make_shared<EnteredPlace>();
    place_->place.is_counting = true;
  }
  previous_ = autocast_state();
  AutocastAccess::install(state_);
}

Autocast::~Autocast() { AutocastAccess::install(previous_); }

Scope::Scope(const std::string& name) {
  if (name.empty()) fail("Scope", "the name is empty");
  place_ = std::make_shared<EnteredPlace>(name);
}

Fp64::Fp64() : Autocast(AutocastAccess::fp64()) {}

}  // namespace amp
}  // namespace mantissa
