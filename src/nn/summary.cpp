// Printing a module.
#include <algorithm>
#include <ostream>

#include "module_state.h"

namespace mantissa::nn {

using namespace detail;

namespace {

/// Such as "1,234".
std::string in_thousands(std::int64_t count) {
  std::string digits = std::to_string(count);
  for (auto at = std::ssize(digits) - 3; at > 0; at -= 3) digits.insert(digits.begin() + at, ',');
  return digits;
}

/// Its type, in which a function such as "&(tanh(Tensor const&))" is only "tanh".
std::string short_name(const Module& module) {
  std::string name = type_name(typeid(module));
  const std::size_t address = name.find("<&");
  if (address == std::string::npos) return name;
  const std::size_t start = name.find_first_not_of("<&(", address);
  return name.substr(0, address + 1) + name.substr(start, name.find_first_of("(>", start) - start) + ">";
}

std::int64_t values_in(const Module& module, bool only_trainable) {
  std::int64_t count = 0;
  for (const Tensor& parameter : module.parameters())
    count += !only_trainable || parameter.requires_grad() ? parameter.numel() : 0;
  return count;
}

}  // namespace

std::string to_string(const Module& module) {
  std::vector<std::pair<std::string, std::string>> lines;
  std::size_t widest = 0;
  for (const auto& [path, each] : module.named_modules()) {
    const std::size_t depth = path.empty() ? 0 : 1 + std::ranges::count(path, '.');
    std::string line =
        text(std::string(2 * depth, ' '), path.substr(path.rfind('.') + 1), path.empty() ? "" : ": ", short_name(each));
    const std::string own = listed(ModuleAccess::state(each).parameters, [](const auto& item) {
      return text(item.first, " ", array_of(item.second), item.second.requires_grad() ? "" : " frozen");
    });
    if (!own.empty()) line += "(" + own + ")";
    const std::int64_t count = values_in(each, false);
    lines.emplace_back(line, count > 0 ? in_thousands(count) : "");
    if (count > 0) widest = std::max(widest, line.size() + lines.back().second.size());
  }
  std::string result;
  for (const auto& [line, count] : lines)
    result += text(line, std::string(count.empty() ? 0 : widest + 2 - line.size() - count.size(), ' '), count, "\n");
  return text(result, in_thousands(values_in(module, false)), " parameters, of which ",
              in_thousands(values_in(module, true)), " are trainable");
}

std::ostream& operator<<(std::ostream& out, const Module& module) { return out << to_string(module); }

}  // namespace mantissa::nn
