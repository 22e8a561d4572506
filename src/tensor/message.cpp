#include "message.h"

#include <charconv>
#include <cstdio>
#include <mutex>
#include <utility>

namespace mantissa {
namespace {
std::mutex handler_mutex;
WarningHandler& current_handler() {
  static WarningHandler handler;
  return handler;
}
}  // namespace

WarningHandler set_warning_handler(WarningHandler handler) {
  const std::lock_guard lock(handler_mutex);
  return std::exchange(current_handler(), std::move(handler));
}

namespace detail {

Part::Part(double value) {
  char digits[32];
  text.assign(digits, std::to_chars(digits, digits + sizeof digits, value).ptr);
}

std::string join(std::initializer_list<Part> parts) {
  std::string result;
  for (const Part& part : parts) result += part.text;
  return result;
}

void warn(const std::string& message) {
  std::unique_lock lock(handler_mutex);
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
