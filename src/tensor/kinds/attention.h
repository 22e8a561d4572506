#pragma once

#include <algorithm>

#include "kind.h"

namespace mantissa::detail::kind {

/// q [.., H, T, D], k [.., G, S, D], v [.., G, S, E] and a mask [.., H, T, S] agree on the axes before the
/// heads, and each run of H / G heads of q shares one head of k and v. Dropout keeps the weights that `RandomOp::keep`
/// would from the generator's state. The last axis of a result lies along memory. The mask is boolean, or it has the
/// compute type and is added to the scores, and then -inf hides a key.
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
  std::int64_t shift = 0;  ///< a causal query i sees the keys up to i + shift

  /// How many of the first keys a query may see, whatever the mask says.
  MANTISSA_SHARED std::int64_t keys_in_reach(std::int64_t query, std::int64_t keys) const {
    const std::int64_t count = causal ? query + shift + 1 : keys;
    return count < 0 ? 0 : count < keys ? count : keys;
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
    std::int64_t pairs = 0;
    for (std::int64_t query = 0; query < queries[-2]; ++query) pairs += keys_in_reach(query, values[-2]);
    // Backward makes the scores again.
    const std::int64_t depth = in[grad] ? 3 * queries[-1] + 2 * values[-1] : queries[-1] + values[-1];
    return 2 * static_cast<double>(product(queries, 0, queries.size() - 2) * pairs) * static_cast<double>(depth);
  }
  bool operator==(const Attention&) const = default;
};

}  // namespace mantissa::detail::kind
