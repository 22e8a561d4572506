// Moving values by an index. The table is [outer, n, inner] and the items [outer, m, inner], both contiguous. The index
// is i64, of the items' shape, with any strides. An index outside [0, n) is an error.
#pragma once

#include "kind.h"

namespace mantissa::detail::kind {

struct Gather {
  enum In { table, index };
  enum Out { items };
  static constexpr Traits traits{.can_fail = true, .has_free_dtypes = false};

  static std::string name(const char* /*user*/, Operands /*out*/, Operands /*in*/) { return "gather"; }
  bool operator==(const Gather&) const = default;
};

/// Writes the items into the table. No two go to one place.
struct Scatter {
  enum In { items, index };
  enum Out { table };
  static constexpr Traits traits{.is_pure = false, .can_fail = true, .has_free_dtypes = false};

  static std::string name(const char* /*user*/, Operands /*out*/, Operands /*in*/) { return "scatter"; }
  bool operator==(const Scatter&) const = default;
};

/// Adds the items to the table, in the order of m. Both are in the compute type.
struct ScatterAdd {
  enum In { items, index };
  enum Out { table };
  static constexpr Traits traits{.is_pure = false, .can_fail = true, .has_free_dtypes = false};

  static std::string name(const char* /*user*/, Operands /*out*/, Operands /*in*/) { return "scatter_add"; }
  bool operator==(const ScatterAdd&) const = default;
};

}  // namespace mantissa::detail::kind
