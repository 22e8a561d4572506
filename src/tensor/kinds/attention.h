#pragma once

#include <algorithm>

#include "kind.h"

namespace mantissa::detail::kind {

/// q [.., H, T, D], k [.., G, S, D], v [.., G, S, E] and a boolean mask [.., H, T, S] agree on the axes before the
/// heads, and each run of H / G heads of q shares one head of k and v. Dropout keeps the weights that `RandomOp::keep`
/// would from the generator's state. The last axis of a result lies along memory.
///
/// With a gradient of y, the call is the backward pass. dk and dv may have a multiple of G heads that divides H, and
/// each of those is the sum over its own run of q's heads. On a GPU, with operands that suit the tensor cores, backward
/// also needs y and the statistics, f32 [.., H, T, 2], from forward.
struct Attention {
  enum In { q, k, v, mask /*?*/, generator /*?*/, grad /*?*/, saved_y /*?*/, saved_statistics /*?*/ };
  enum Out { y, statistics /*?*/ };
  enum BackwardOut { dq, dk, dv };
  static constexpr Traits traits{};

  double scale = 1, dropout = 0;
  bool causal = false;
  ProductOp products = ProductOp::exact;

  /// How many of the first keys a query may see, whatever the mask says.
  MANTISSA_SHARED std::int64_t keys_in_reach(std::int64_t query, std::int64_t keys) const {
    return causal && query < keys ? query + 1 : keys;
  }
  /// The heads of all batches.
  MANTISSA_HOST static std::int64_t heads_of(const Array& x) { return product(x.shape(), 0, x.rank() - 2); }
  /// Whether a GPU's fused kernels take the dtype and the widths.
  static bool suits_tensor_cores(const Array& queries, const Array& values) {
    const std::int64_t depth = queries.shape()[-1];
    return size_of(queries.dtype()) == 2 && depth > 0 && std::max(depth, values.shape()[-1]) <= 128;
  }

  static std::string name(const char* /*user*/, Operands /*out*/, Operands in) {
    return in[grad] ? "attention_backward" : "attention";
  }
  double flops(Operands /*out*/, Operands in) const {
    const Shape& queries = in[q]->shape();
    const Shape& values = in[v]->shape();
    const std::int64_t seen = std::min(queries[-2], values[-2]);
    const std::int64_t pairs = queries[-2] * values[-2] - (causal ? seen * values[-2] - seen * (seen + 1) / 2 : 0);
    // Backward makes the scores again.
    const std::int64_t depth = in[grad] ? 3 * queries[-1] + 2 * values[-1] : queries[-1] + values[-1];
    return 2 * static_cast<double>(product(queries, 0, queries.size() - 2) * pairs) * static_cast<double>(depth);
  }
  bool operator==(const Attention&) const = default;
};

}  // namespace mantissa::detail::kind
