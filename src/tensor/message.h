// Builds the text of errors and warnings from mixed parts.
#pragma once

#include <concepts>
#include <initializer_list>
#include <string>
#include <string_view>
#include <typeinfo>

#include "error.h"

namespace mantissa::detail {

/// One part of a message: a string, a number, or anything with a `to_string`.
struct Part {
  Part(const char* s) : text(s) {}
  Part(std::string_view s) : text(s) {}
  Part(std::string s) : text(std::move(s)) {}
  Part(double value);
  template <std::integral T>
  Part(T value) : text(std::to_string(value)) {}
  template <class T>
  requires(!std::is_arithmetic_v<T>) && requires(const T& t) { to_string(t); }
  Part(const T& value) : text(to_string(value)) {}

  std::string text;
};

std::string join(std::initializer_list<Part> parts);

template <class... Parts>
std::string text(const Parts&... parts) {
  return join({Part(parts)...});
}

/// The texts of the items, with commas between them. An empty one is left out.
template <class Items, class Text = std::identity>
std::string listed(const Items& items, const Text& text_of = {}) {
  std::string result;
  for (const auto& item : items) {
    const Part part(text_of(item));
    if (!part.text.empty()) result += (result.empty() ? "" : ", ") + part.text;
  }
  return result;
}

/// Throws `Error("op: parts...")`.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(std::string_view op, const Parts&... parts) {
  throw Error(text(op, ": ", parts...));
}

/// A type as it is written in a program, but with no namespaces or other scopes.
std::string type_name(const std::type_info& type);

void warn(const std::string& message);

}  // namespace mantissa::detail
