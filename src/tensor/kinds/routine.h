#pragma once

#include "kind.h"

namespace mantissa::detail {

struct Call;

namespace kind {

/// A kernel for the CPU that is written outside the back ends, such as a matrix decomposition. Its tasks are
/// independent, so threads share them out, and each writes nothing but its own part of the results.
struct Routine {
  static constexpr Traits traits{.can_fail = true, .has_free_dtypes = false};

  void (*run)(const Call& call, std::int64_t task) = nullptr;
  std::int64_t tasks = 0;
  std::int64_t work = 0;       ///< of one task, in simple operations
  std::int64_t parameter = 0;  ///< which is for `run` to interpret

  bool operator==(const Routine&) const = default;
};

}  // namespace kind
}  // namespace mantissa::detail
