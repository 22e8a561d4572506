// What we believe that cuBLASLt accepts. The emulator enforces it, and on a GPU, cublas_test.cpp holds it against the
// library.
#pragma once

#include <string>

#include "cuda/products.h"

/// The first rule that a problem breaks on a GPU of this capability (such as 89), or nothing.
inline std::string broken_rule(const mantissa::detail::cuda::Problem& p, int capability) {
  auto is_fp8 = [](cudaDataType_t type) { return type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2; };
  const cudaDataType_t a = p.a.type;
  const cudaDataType_t d = p.d.type;
  const bool fp8 = is_fp8(a);

  const bool operands = fp8 ? is_fp8(p.b.type) && (a == CUDA_R_8F_E4M3 || p.b.type == CUDA_R_8F_E4M3) : a == p.b.type;
  const bool output =
      fp8 ? d == CUDA_R_16F || d == CUDA_R_16BF || d == CUDA_R_32F : d == a || (d == CUDA_R_32F && a != CUDA_R_64F);
  const bool tf32 = p.compute == CUBLAS_COMPUTE_32F_FAST_TF32;
  const bool compute =
      a == CUDA_R_64F ? p.compute == CUBLAS_COMPUTE_64F : p.compute == CUBLAS_COMPUTE_32F || (tf32 && a == CUDA_R_32F);
  if (!operands || !output || !compute) return "these types do not go together";
  if (capability < (fp8 ? 89 : tf32 || a == CUDA_R_16BF ? 80 : 0)) return "the GPU lacks these types";
  if (p.has_scale && !fp8) return "only FP8 takes a scale";
  using mantissa::detail::cuda::Scales;
  if (p.a_scales != Scales::tensor || p.b_scales != Scales::tensor) {
    if (capability != 90) return "the GPU lacks these types";
    if (!p.has_scale || p.a_scales == Scales::tensor || p.b_scales == Scales::tensor)
      return "both operands need scales for their blocks";
    if (p.a_scales == Scales::squares && p.b_scales == Scales::squares) return "only one operand may have squares";
    if (p.d.rows % 4 != 0 || p.d.columns % 4 != 0) return "block scales need multiples of 4";
  }

  for (const auto* m : {&p.a, &p.b, &p.d}) {
    if (m->rows < 1 || m->columns < 1) return "a matrix is empty";
    if (m->leading < m->rows) return "a leading dimension is below its row count";
    const std::int64_t size = is_fp8(m->type) ? 1 : m->type == CUDA_R_64F ? 8 : m->type == CUDA_R_32F ? 4 : 2;
    if (p.batch > 1 && m->batch_stride * size % m->alignment != 0) return "the batch's later matrices are less aligned";
    if (fp8 && (m->alignment < 16 || m->leading * size % 16 != 0 || m->rows * size % 16 != 0))
      return "FP8 needs multiples of 16";
  }
  if ((p.a.transposed ? p.a.columns : p.a.rows) != p.d.rows ||
      (p.b.transposed ? p.b.rows : p.b.columns) != p.d.columns ||
      (p.a.transposed ? p.a.rows : p.a.columns) != (p.b.transposed ? p.b.columns : p.b.rows)) {
    return "the sizes do not agree";
  }
  if (fp8 && (!p.a.transposed || p.b.transposed)) return "FP8 takes only the T, N form";
  return "";
}
