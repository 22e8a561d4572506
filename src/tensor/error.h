#pragma once

#include <functional>
#include <stdexcept>
#include <string>

namespace mantissa {

/// Every failure throws this. The message starts with the op that failed.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Receives the text of a warning.
using WarningHandler = std::function<void(const std::string&)>;

/// Sends warnings to `handler` and returns the previous one. An empty handler prints to stderr.
WarningHandler set_warning_handler(WarningHandler handler);

}  // namespace mantissa
