#include "state_dict.h"

#include "tape.h"

namespace mantissa {

using namespace detail;

StateDict::StateDict(std::initializer_list<value_type> items) {
  for (const auto& [name, tensor] : items) set(name, tensor);
}

void StateDict::set(const std::string& name, const Tensor& tensor) {
  if (!tensor.defined()) fail("StateDict", "the tensor for \"", name, "\" is undefined");
  if (const auto found = places_.find(name); found != places_.end()) {
    items_[found->second].second = tensor;
    return;
  }
  items_.emplace_back(name, tensor);
  places_.emplace(name, items_.size() - 1);
}

bool StateDict::erase(const std::string& name) {
  const auto found = places_.find(name);
  if (found == places_.end()) return false;
  const std::size_t place = found->second;
  places_.erase(found);
  items_.erase(items_.begin() + static_cast<std::ptrdiff_t>(place));
  for (auto& [key, other] : places_) other -= other > place ? 1 : 0;
  return true;
}

const Tensor& StateDict::at(const std::string& name) const {
  if (const auto found = places_.find(name); found != places_.end()) return items_[found->second].second;
  constexpr std::size_t shown = 20;
  std::string names;
  for (std::size_t i = 0; i < std::min(size(), shown); ++i) names += text(i > 0 ? ", " : ": ", items_[i].first);
  fail("StateDict", "no tensor is named \"", name, "\"; there are ", size(), names, size() > shown ? ", ..." : "");
}

void detail::require_same_keys(const char* op, const StateDict& wanted, const StateDict& given) {
  std::string problems;
  for (const auto& [name, tensor] : wanted) {
    if (!given.contains(name)) {
      problems += text("\n  missing: ", name);
    } else if (const Tensor& other = given.at(name);
               other.shape() != tensor.shape() || (is_floating(other.dtype()) && !is_floating(tensor.dtype()))) {
      problems += text("\n  mismatched: ", name, " is ", array_of(other), ", but ", array_of(tensor), " is needed");
    }
  }
  for (const auto& [name, tensor] : given) {
    if (!wanted.contains(name)) problems += text("\n  unexpected: ", name);
  }
  if (!problems.empty()) fail(op, "the state does not fit, and nothing was loaded:", problems);
}

}  // namespace mantissa
