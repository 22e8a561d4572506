// Checks on the numbers in option structs.
#pragma once

#include <cmath>

#include "../tensor/message.h"

namespace mantissa::detail {

template <class Number>
void require_at_least(std::string_view op, const char* name, Number value, int least) {
  if (!(value >= least) || !std::isfinite(static_cast<double>(value))) {
    fail(op, name, " must be finite and at least ", least, ", but is ", value);
  }
}

inline void require_fraction(std::string_view op, const char* name, double value) {
  if (!(value >= 0 && value < 1)) fail(op, name, " must be in [0, 1), but is ", value);
}

}  // namespace mantissa::detail
