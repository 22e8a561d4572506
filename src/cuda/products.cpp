#include "products.h"

#include "../tensor/thread_state.h"

namespace mantissa::detail::cuda {
namespace {

constexpr int64_t workspace_bytes = int64_t{32} << 20;
constexpr std::size_t most_plans = 1024;

// An attribute's size must be exactly that of its documented type, so each call names the type.
template <class T>
void set(cublasLtMatmulDesc_t to, cublasLtMatmulDescAttributes_t attribute, std::type_identity_t<T> value) {
  check(cublas().MatmulDescSetAttribute(to, attribute, &value, sizeof value), "MatmulDescSetAttribute");
}
template <class T>
void set(cublasLtMatrixLayout_t to, cublasLtMatrixLayoutAttribute_t attribute, std::type_identity_t<T> value) {
  check(cublas().MatrixLayoutSetAttribute(to, attribute, &value, sizeof value), "MatrixLayoutSetAttribute");
}
template <class T>
void set(cublasLtMatmulPreference_t to, cublasLtMatmulPreferenceAttributes_t attribute, std::type_identity_t<T> value) {
  check(cublas().MatmulPreferenceSetAttribute(to, attribute, &value, sizeof value), "MatmulPreferenceSetAttribute");
}

std::shared_ptr<cublasLtMatrixLayoutOpaque_t> make_layout(const Matrix& matrix, std::int32_t batch) {
  cublasLtMatrixLayout_t layout = nullptr;
  check(cublas().MatrixLayoutCreate(&layout, matrix.type, matrix.rows, matrix.columns, matrix.leading),
        "MatrixLayoutCreate");
  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> owned(layout, cublas().MatrixLayoutDestroy);
  set<std::int32_t>(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch);
  set<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
  return owned;
}

void set_pointers(cublasLtMatmulDesc_t description, const Problem& problem, const Pointers& pointers) {
  if (problem.has_bias) set<const void*>(description, CUBLASLT_MATMUL_DESC_BIAS_POINTER, pointers.bias);
  if (!problem.has_scale) return;
  set<const void*>(description, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, pointers.a_scale);
  set<const void*>(description, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, pointers.b_scale);
}

void set_scale_modes([[maybe_unused]] cublasLtMatmulDesc_t description, [[maybe_unused]] const Problem& problem) {
#if CUDART_VERSION >= 12090
  auto mode = [](Scales scales) {
    return scales == Scales::squares ? CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F
                                     : CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F;
  };
  set<std::int32_t>(description, CUBLASLT_MATMUL_DESC_A_SCALE_MODE, mode(problem.a_scales));
  set<std::int32_t>(description, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, mode(problem.b_scales));
#endif
}

}  // namespace

Products& Context::products() {
  const Scoped lasting(scratch_, nullptr);
  if (!products_) products_ = std::make_shared<Products>(*this);
  return *products_;
}

Products::Products(Context& gpu) : gpu_(gpu), workspace_(gpu.scratch<char>(workspace_bytes)) {
  check(cublas().Create(&handle_), "Create");
}

Products::Plan Products::make_plan(const Problem& problem, const Pointers& pointers) const {
  auto layout = [&](const Matrix& matrix) { return make_layout(matrix, problem.batch); };
  Plan plan{{}, layout(problem.a), layout(problem.b), layout(problem.d), {}, false};
  cublasLtMatmulDesc_t description = nullptr;
  check(cublas().MatmulDescCreate(&description, problem.compute,
                                  problem.compute == CUBLAS_COMPUTE_64F ? CUDA_R_64F : CUDA_R_32F),
        "MatmulDescCreate");
  plan.description.reset(description, cublas().MatmulDescDestroy);
  set<std::int32_t>(description, CUBLASLT_MATMUL_DESC_TRANSA, problem.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  set<std::int32_t>(description, CUBLASLT_MATMUL_DESC_TRANSB, problem.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (problem.has_bias) set<std::uint32_t>(description, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
  if (problem.a_scales != Scales::tensor) set_scale_modes(description, problem);
  set_pointers(description, problem, pointers);  // the heuristic looks at their alignment

  cublasLtMatmulPreference_t preference = nullptr;
  check(cublas().MatmulPreferenceCreate(&preference), "MatmulPreferenceCreate");
  const std::shared_ptr<cublasLtMatmulPreferenceOpaque_t> owned(preference, cublas().MatmulPreferenceDestroy);
  set<std::uint64_t>(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
  // A product that is split along its depth must not add its parts in a 16-bit output. Even so, it would round its sum
  // to that output before it adds a bias, and so round twice.
  const bool may_split = !problem.has_bias || problem.d.type == CUDA_R_32F || problem.d.type == CUDA_R_64F;
  set<std::uint32_t>(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                     may_split ? CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE : CUBLASLT_REDUCTION_SCHEME_NONE);
  set<std::uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem.a.alignment);
  set<std::uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem.b.alignment);
  set<std::uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, problem.d.alignment);
  set<std::uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem.d.alignment);

  cublasLtMatmulHeuristicResult_t result{};
  int count = 0;
  const cublasStatus_t status = cublas().MatmulAlgoGetHeuristic(
      handle_, description, plan.a.get(), plan.b.get(), plan.d.get(), plan.d.get(), preference, 1, &result, &count);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED) check(status, "MatmulAlgoGetHeuristic");
  plan.found = status == CUBLAS_STATUS_SUCCESS && count > 0;  // it can succeed with no result
  plan.algorithm = result.algo;
  return plan;
}

bool Products::run(const Problem& problem, const Pointers& pointers) {
  auto known = plans_.find(problem);
  if (known == plans_.end()) {
    if (plans_.size() == most_plans) plans_.clear();
    known = plans_.emplace(problem, make_plan(problem, pointers)).first;
  }
  const Plan& plan = known->second;
  if (!plan.found) return false;

  set_pointers(plan.description.get(), problem, pointers);
  const double wide[] = {1, 0};
  const float narrow[] = {1, 0};
  auto factor = [&](int i) {
    return problem.compute == CUBLAS_COMPUTE_64F ? static_cast<const void*>(wide + i) : narrow + i;
  };
  check(cublas().Matmul(handle_, plan.description.get(), factor(0), pointers.a, plan.a.get(), pointers.b, plan.b.get(),
                        factor(1), pointers.d, plan.d.get(), pointers.d, plan.d.get(), &plan.algorithm,
                        workspace_.data(), workspace_bytes, gpu_.stream()),
        "Matmul");
  return true;
}

}  // namespace mantissa::detail::cuda
