// cuBLASLt, as a table of functions. Linking it would add a tenth of a second and 200 MB to the start of every program,
// so it is loaded at the first product on a GPU.
#pragma once

#include <cublasLt.h>

namespace mantissa::detail::cuda {

// clang-format off
#define MANTISSA_CUBLAS_FUNCTIONS(F)                                       \
  F(Create) F(GetStatusString) F(Matmul) F(MatmulAlgoGetHeuristic)         \
  F(MatmulDescCreate) F(MatmulDescDestroy) F(MatmulDescSetAttribute)       \
  F(MatrixLayoutCreate) F(MatrixLayoutDestroy) F(MatrixLayoutSetAttribute) \
  F(MatmulPreferenceCreate) F(MatmulPreferenceDestroy) F(MatmulPreferenceSetAttribute)
// clang-format on

struct CublasLt {
#define F(name) decltype(&cublasLt##name) name;
  MANTISSA_CUBLAS_FUNCTIONS(F)
#undef F
};

/// Loads the library on first use.
CublasLt& cublas();

/// Throws unless a call to cuBLASLt succeeded.
void check(cublasStatus_t status, const char* what);

}  // namespace mantissa::detail::cuda
