#include "message.h"

#include <cxxabi.h>

#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <utility>
#include <vector>

#include "process.h"

namespace mantissa {
namespace {

WarningHandler& current_handler() {
  static auto* const handler = new WarningHandler;
  return *handler;
}

/// The handler may own a log that has yet to be flushed. This priority frees it after the host's static destructors.
[[gnu::destructor(101)]] void free_handler() { set_warning_handler({}); }

}  // namespace

WarningHandler set_warning_handler(WarningHandler handler) {
  const std::lock_guard lock(detail::mutex_of(detail::Shared::warning_handler));
  return std::exchange(current_handler(), std::move(handler));
}

namespace detail {

Part::Part(double value) {
  char digits[32];
  text.assign(digits, std::to_chars(digits, digits + sizeof digits, value).ptr);
}

std::string type_name(const std::type_info& type) {
  const std::unique_ptr<char, void (*)(void*)> spelled(abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr),
                                                       std::free);
  std::string name;
  std::vector<std::size_t> starts{0};  // of the name that is being read, at each depth of brackets
  for (const char c : std::string_view(spelled ? spelled.get() : type.name())) {
    name += c;
    if (c == '<' || c == '(') starts.push_back(name.size());
    if ((c == '>' || c == ')') && starts.size() > 1) starts.pop_back();
    if (c == ' ' || c == '&') starts.back() = name.size();
    if (c == ':') name.resize(starts.back());
  }
  return name;
}

std::string join(std::initializer_list<Part> parts) {
  std::string result;
  for (const Part& part : parts) result += part.text;
  return result;
}

void warn(const std::string& message) {
  std::unique_lock lock(mutex_of(Shared::warning_handler));
  const WarningHandler handler = current_handler();
  lock.unlock();  // the handler may itself warn, or replace the handler
  if (handler) {
    handler(message);
  } else {
    std::fprintf(stderr, "mantissa: warning: %s\n", message.c_str());
  }
}

}  // namespace detail
}  // namespace mantissa
