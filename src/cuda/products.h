// Matrix products in cuBLASLt's own terms: column-major, D = op(A) a_scale op(B) b_scale + bias.
#pragma once

#include <compare>
#include <map>

#include "context.h"
#include "cublas.h"

namespace mantissa::detail::cuda {

/// A batch of matrices as they lie in memory.
struct Matrix {
  cudaDataType_t type;
  bool transposed;
  int64_t rows, columns, leading, batch_stride;
  std::uint32_t alignment;  // in bytes: the largest power of two, up to 256, that divides every column's address

  auto operator<=>(const Matrix&) const = default;  // NOLINT(modernize-use-nullptr): a false alarm
};

/// Which codes of an FP8 operand share a scale: all, each 128 along the depth, or each square of 128 x 128.
enum class Scales : std::uint8_t { tensor, vectors, squares };
constexpr int64_t scaled_block = 128;

/// All that the choice of an algorithm depends on.
struct Problem {
  cublasComputeType_t compute;
  Matrix a, b, d;
  std::int32_t batch;
  bool has_bias, has_scale;
  Scales a_scales = Scales::tensor, b_scales = Scales::tensor;

  auto operator<=>(const Problem&) const = default;  // NOLINT(modernize-use-nullptr): a false alarm
};

struct Pointers {
  const void *a, *b;
  void* d;
  const void* bias;                                   // aligned to 256 bytes
  const void *a_scale = nullptr, *b_scale = nullptr;  // likewise
};

/// One GPU's handle, workspace and plans.
class Products {
 public:
  explicit Products(Context& gpu);

  /// Returns false, having done nothing, if cuBLASLt has no algorithm for the problem.
  bool run(const Problem& problem, const Pointers& pointers);

 private:
  struct Plan {
    std::shared_ptr<cublasLtMatmulDescOpaque_t> description;
    std::shared_ptr<cublasLtMatrixLayoutOpaque_t> a, b, d;
    cublasLtMatmulAlgo_t algorithm;
    bool found;
  };
  Plan make_plan(const Problem& problem, const Pointers& pointers) const;

  Context& gpu_;
  cublasLtHandle_t handle_ = nullptr;
  Array workspace_;
  std::map<Problem, Plan> plans_;
};

}  // namespace mantissa::detail::cuda
