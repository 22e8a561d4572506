#include "overrides.h"

#include <algorithm>

#include "op_table.h"

namespace mantissa::detail {

const Policy* OpSite::locate(std::string site, std::span<Tensor* const> inputs, const Policy* policy) {
  static const auto* const in_f32 = new FixedPolicy(DType::f32);  // static destructors may still need it
  if (policy && policy->keep && policy->keep->has(site)) policy = in_f32;
  if (policy) policy = policy->at(site);
  exceptions_ = std::uncaught_exceptions();
  observer_ = observing();
  if (observer_) observer_->begins(std::move(site), inputs);
  return policy;
}

KeepList::KeepList(const std::vector<std::string>& given, const char* option) : names(given), used(given.size()) {
  if (std::ranges::count(names, "") > 0) fail(option, "a name is empty");
}

bool KeepList::has(std::string_view site) const {
  bool found = false;
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (covers(names[i], site)) found = used[i] = true;
  }
  return found;
}

std::vector<std::string_view> op_names() {
#define ROW(name, ...) #name,
  std::vector<std::string_view> names{MANTISSA_OPS(ROW) MANTISSA_ELEMENTWISE(ROW)};
#undef ROW
  for (const char* part : {"copy", "logit_loss", "standardize", "tanh_derivative", "tanh_curvature", "normal_cdf"})
    std::erase(names, part);  // it is a part of other ops
  return names;
}

}  // namespace mantissa::detail
