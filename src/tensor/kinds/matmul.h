#pragma once

#include <array>

#include "kind.h"

namespace mantissa::detail::kind {

/// result = a b + bias, for a [B, M, K], b [B, K, N] and a contiguous result [B, M, N]. The matrices have one dtype,
/// unless the product is in FP8. With steps, B is 1, and each matrix is codes that stand for so many of its f32 step:
/// one number, or on an H100 a matrix with one for each block of 1 x 128 or 128 x 128 codes.
struct Matmul {
  enum In { a, b, bias /*?*/, a_step /*?*/, b_step /*?*/ };
  enum Out { result };
  static constexpr Traits traits{};

  ProductOp op = ProductOp::exact;
  /// For a, b and the result: whether a program has padded its rows, and the product may overwrite that padding.
  std::array<bool, 3> has_padding = {};

  std::string name(const char* /*user*/, Operands /*out*/, Operands /*in*/) const {
    return name_among({"matmul", "matmul_tf32", "matmul_fp8"}, op);
  }
  static double flops(Operands out, Operands in) {
    return 2 * static_cast<double>(out[result]->numel()) * static_cast<double>(in[a]->shape()[2]);
  }
  bool operator==(const Matmul&) const = default;
};

}  // namespace mantissa::detail::kind
