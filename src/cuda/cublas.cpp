#include "cublas.h"

#include <dlfcn.h>

#include "../tensor/message.h"

namespace mantissa::detail::cuda {
namespace {

CublasLt load() {
  const std::string file = text("libcublasLt.so.", CUBLAS_VER_MAJOR);
  void* library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) library = dlopen(text(MANTISSA_CUDA_LIB, "/", file).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library)
    fail("matmul", "cannot load cuBLASLt (", dlerror(), "): put the folder of ", file, " in LD_LIBRARY_PATH");

  auto find = [&](const char* name) {
    void* function = dlsym(library, name);
    if (!function) fail("matmul", file, " has no function ", name);
    return function;
  };
#define F(name) reinterpret_cast<decltype(CublasLt::name)>(find("cublasLt" #name)),
  return {MANTISSA_CUBLAS_FUNCTIONS(F)};
#undef F
}

}  // namespace

CublasLt& cublas() {
  static CublasLt table = load();
  return table;
}

void check(cublasStatus_t status, const char* what) {
  if (status != CUBLAS_STATUS_SUCCESS)
    fail("matmul", "cuBLASLt's ", what, " failed: ", cublas().GetStatusString(status));
}

}  // namespace mantissa::detail::cuda
