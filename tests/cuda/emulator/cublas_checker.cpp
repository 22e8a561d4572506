// Stands in for cuBLASLt's handle, heuristic and product. The descriptors are the real library's, and are read back.
#include <vector>

#include "../cublas_rules.h"
#include "dry_run.h"
#include "tensor/element.h"
#include "threads.h"

namespace emulator {

bool refuse_bias = false;

namespace {

using namespace mantissa;
using namespace mantissa::detail;
using cuda::Matrix;
using cuda::Problem;
using cuda::Scales;
using std::int64_t;

template <class T, class Get, class Object, class Attribute>
T read(Get get, Object object, Attribute attribute) {
  T value{};
  std::size_t written = 0;
  if (get(object, attribute, &value, sizeof value, &written) != CUBLAS_STATUS_SUCCESS)
    fault("cannot read a cuBLASLt attribute");
  return value;
}
#define DESCRIPTION(T, name) read<T>(cublasLtMatmulDescGetAttribute, description, CUBLASLT_MATMUL_DESC_##name)
#define LAYOUT(T, name) read<T>(cublasLtMatrixLayoutGetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_##name)
#define PREFERENCE(T, name) read<T>(cublasLtMatmulPreferenceGetAttribute, preference, CUBLASLT_MATMUL_PREF_##name)

/// What the heuristic was told, kept in the algorithm that it returns.
struct Promises {
  std::uint32_t a, b, d;  // alignments
  std::uint64_t workspace;
};

/// The problem that the descriptors state, and the first rule that it breaks.
std::pair<Problem, std::string> describe(cublasLtMatmulDesc_t description,
                                         std::array<cublasLtMatrixLayout_t, 3> layouts, Promises aligned) {
  Problem p{static_cast<cublasComputeType_t>(DESCRIPTION(std::int32_t, COMPUTE_TYPE)),
            {},
            {},
            {},
            0,
            DESCRIPTION(std::uint32_t, EPILOGUE) == CUBLASLT_EPILOGUE_BIAS,
            DESCRIPTION(const void*, A_SCALE_POINTER) != nullptr};
  std::string broken;
  auto matrix = [&](cublasLtMatrixLayout_t layout, std::int32_t operation, std::uint32_t alignment) {
    const auto batch = LAYOUT(std::int32_t, BATCH_COUNT);
    if (std::exchange(p.batch, batch) != batch && layout != layouts[0]) broken = "the layouts' batch counts differ";
    if (LAYOUT(std::int32_t, ORDER) != CUBLASLT_ORDER_COL) broken = "a layout is not column-major";
    return Matrix{static_cast<cudaDataType_t>(LAYOUT(std::uint32_t, TYPE)),
                  operation == CUBLAS_OP_T,
                  LAYOUT(int64_t, ROWS),
                  LAYOUT(int64_t, COLS),
                  LAYOUT(int64_t, LD),
                  LAYOUT(int64_t, STRIDED_BATCH_OFFSET),
                  alignment};
  };
  p.a = matrix(layouts[0], DESCRIPTION(std::int32_t, TRANSA), aligned.a);
  p.b = matrix(layouts[1], DESCRIPTION(std::int32_t, TRANSB), aligned.b);
  p.d = matrix(layouts[2], CUBLAS_OP_N, aligned.d);
  auto scales = [](std::int32_t mode) {
    return mode == CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F       ? Scales::vectors
           : mode == CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F ? Scales::squares
                                                                 : Scales::tensor;
  };
  p.a_scales = scales(DESCRIPTION(std::int32_t, A_SCALE_MODE));
  p.b_scales = scales(DESCRIPTION(std::int32_t, B_SCALE_MODE));
  if (DESCRIPTION(std::int32_t, SCALE_TYPE) != (p.compute == CUBLAS_COMPUTE_64F ? CUDA_R_64F : CUDA_R_32F)) {
    broken = "alpha and beta have the wrong type";
  }
  return {p, broken.empty() ? broken_rule(p, capability(current_device())) : broken};
}

cublasStatus_t heuristic(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t description, cublasLtMatrixLayout_t a,
                         cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t /*c*/, cublasLtMatrixLayout_t d,
                         cublasLtMatmulPreference_t preference, int /*wanted*/,
                         cublasLtMatmulHeuristicResult_t* results, int* count) {
  ++counters.plans;
  const Promises promises{
      PREFERENCE(std::uint32_t, MIN_ALIGNMENT_A_BYTES), PREFERENCE(std::uint32_t, MIN_ALIGNMENT_B_BYTES),
      std::max(PREFERENCE(std::uint32_t, MIN_ALIGNMENT_C_BYTES), PREFERENCE(std::uint32_t, MIN_ALIGNMENT_D_BYTES)),
      PREFERENCE(std::uint64_t, MAX_WORKSPACE_BYTES)};
  auto [problem, broken] = describe(description, {a, b, d}, promises);
  if (PREFERENCE(std::uint32_t, REDUCTION_SCHEME_MASK) & ~CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) {
    broken = "a split product may add its parts in the output type";
  }
  // The back end falls back when there is no algorithm, so a broken rule has to be a fault, or no test would notice.
  if (!broken.empty()) fault("cuBLASLt: " + broken);
  *count = broken.empty() && !(refuse_bias && problem.has_bias) ? 1 : 0;
  std::memcpy(&results->algo, &promises, sizeof promises);
  return CUBLAS_STATUS_SUCCESS;
}

DType dtype_of(cudaDataType_t type) {
  switch (type) {
    case CUDA_R_64F: return DType::f64;
    case CUDA_R_16F: return DType::f16;
    case CUDA_R_16BF: return DType::bf16;
    case CUDA_R_8F_E4M3: return DType::f8e4m3;
    case CUDA_R_8F_E5M2: return DType::f8e5m2;
    default: return DType::f32;
  }
}

bool fits(const Matrix& m, const void* data, int64_t batch) {
  const int64_t extent = (batch - 1) * m.batch_stride + (m.columns - 1) * m.leading + m.rows;
  return reinterpret_cast<std::uintptr_t>(data) % m.alignment == 0 &&
         is_allocated(data, extent * size_of(dtype_of(m.type)));
}

/// One matrix of the batch, with no gaps: column after column as it is stored if `along_rows`, and else row after row.
std::vector<double> lines_of(const Problem& p, const Matrix& m, const void* data, int64_t index, bool along_rows) {
  std::vector<double> lines(m.rows * m.columns);
  for (int64_t c = 0; c < m.columns; ++c) {
    for (int64_t r = 0; r < m.rows; ++r) {
      auto value = load_element<double>(dtype_of(m.type), data, index * m.batch_stride + c * m.leading + r);
      if (p.compute == CUBLAS_COMPUTE_32F_FAST_TF32) value = decode(encode(value, {8, 10, true}), {8, 10, true});
      lines[along_rows ? c * m.rows + r : r * m.columns + c] = value;
    }
  }
  return lines;
}

/// Multiplies the codes of an operand by the scales of their blocks. Code k of a line is at `line * apart + k * step`.
void scale_blocks(std::vector<double>& codes, Scales kind, const void* scales, int64_t lines, int64_t apart,
                  int64_t step) {
  constexpr int64_t block = cuda::scaled_block;
  const int64_t depth = std::ssize(codes) / lines, blocks = ceil_div(depth, block),
                pitch = round_up<int64_t>(blocks, 4);
  if (!is_allocated(scales, 4 * (kind == Scales::vectors ? blocks * lines : pitch * ceil_div(lines, block))))
    return fault("cuBLASLt: the scales of an operand's blocks overrun their allocation");
  for (int64_t line = 0; line < lines; ++line) {
    for (int64_t k = 0; k < depth; ++k) {
      const int64_t index = kind == Scales::vectors ? k / block * lines + line : line / block * pitch + k / block;
      codes[line * apart + k * step] *= static_cast<const float*>(scales)[index];
    }
  }
}

/// sums = a b, for a column-major matrix a and one column b. Each sum takes its terms in order.
EMULATOR_INNER_LOOP void multiply_column(double* __restrict sums, const double* a, const double* b, int64_t rows,
                                         int64_t depth) {
  for (int64_t r = 0; r < rows; ++r) sums[r] = 0;
  for (int64_t k = 0; k < depth; ++k) {
    for (int64_t r = 0; r < rows; ++r) sums[r] += a[k * rows + r] * b[k];
  }
}

void multiply(const Problem& p, const cuda::Pointers& at) {
  const bool fp8 = size_of(dtype_of(p.a.type)) == 1;
  const DType out = dtype_of(p.d.type);
  const DType bias = fp8 && out == DType::f32 ? DType::bf16 : out;
  if (!fits(p.a, at.a, p.batch) || !fits(p.b, at.b, p.batch) || !fits(p.d, at.d, p.batch) ||
      (p.has_bias && !is_allocated(at.bias, p.d.rows * size_of(bias))) ||
      (p.has_scale && !(is_allocated(at.a_scale, 4) && is_allocated(at.b_scale, 4)))) {
    return fault("cuBLASLt: an operand overruns its allocation, or is less aligned than the heuristic was told");
  }
  const int64_t depth = p.a.transposed ? p.a.rows : p.a.columns;
  std::vector<double> sums(p.d.rows);
  for (int64_t index = 0; index < p.batch; ++index) {
    std::vector<double> a = lines_of(p, p.a, at.a, index, !p.a.transposed);
    std::vector<double> b = lines_of(p, p.b, at.b, index, !p.b.transposed);
    const bool has_blocks = p.a_scales != Scales::tensor;
    if (has_blocks) scale_blocks(a, p.a_scales, at.a_scale, p.d.rows, 1, p.d.rows);
    if (has_blocks) scale_blocks(b, p.b_scales, at.b_scale, p.d.columns, depth, 1);
    for (int64_t c = 0; c < p.d.columns; ++c) {
      multiply_column(sums.data(), a.data(), b.data() + c * depth, p.d.rows, depth);
      for (int64_t r = 0; r < p.d.rows; ++r) {
        double sum = sums[r];
        if (p.has_scale && !has_blocks)
          sum *= *static_cast<const float*>(at.a_scale) * *static_cast<const float*>(at.b_scale);
        if (p.has_bias) sum += load_element<double>(bias, at.bias, r);
        store_element(out, at.d, index * p.d.batch_stride + c * p.d.leading + r,
                      out == DType::f64 ? sum : static_cast<float>(sum));
      }
    }
  }
}

cublasStatus_t matmul(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t description, const void* alpha, const void* a,
                      cublasLtMatrixLayout_t a_layout, const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                      const void* /*c*/, cublasLtMatrixLayout_t /*c_layout*/, void* d, cublasLtMatrixLayout_t d_layout,
                      const cublasLtMatmulAlgo_t* algorithm, void* workspace, std::size_t workspace_bytes,
                      cudaStream_t stream) {
  Promises promises{};
  std::memcpy(&promises, algorithm, sizeof promises);
  const auto described = describe(description, {a_layout, b_layout, d_layout}, promises);
  const Problem& problem = described.first;
  const DType scalar = problem.compute == CUBLAS_COMPUTE_64F ? DType::f64 : DType::f32;
  if (!described.second.empty() || load_element<double>(scalar, alpha, 0) != 1 ||
      load_element<double>(scalar, beta, 0) != 0 || reinterpret_cast<std::uintptr_t>(workspace) % 256 != 0 ||
      workspace_bytes < promises.workspace) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  counters.fused_biases += problem.has_bias ? 1 : 0;
  const cuda::Pointers at{a,
                          b,
                          d,
                          DESCRIPTION(const void*, BIAS_POINTER),
                          DESCRIPTION(const void*, A_SCALE_POINTER),
                          DESCRIPTION(const void*, B_SCALE_POINTER)};
  if ((reinterpret_cast<std::uintptr_t>(at.bias) | reinterpret_cast<std::uintptr_t>(at.a_scale) |
       reinterpret_cast<std::uintptr_t>(at.b_scale)) %
          16 !=
      0)
    return CUBLAS_STATUS_NOT_SUPPORTED;  // the plan was made for aligned ones
  auto work = [problem, at] { dry_run ? dry_run->multiply(problem) : multiply(problem, at); };
  return enqueue(stream, work) == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

[[maybe_unused]] const bool installed = [] {
  cuda::CublasLt& table = cuda::cublas();
  table.Create = [](cublasLtHandle_t*) { return CUBLAS_STATUS_SUCCESS; };
  table.MatmulAlgoGetHeuristic = heuristic;
  table.Matmul = matmul;
  return true;
}();

}  // namespace
}  // namespace emulator
