// Included first in every .cu file of the emulated build, so that g++ can compile it. The kernels and the host code are
// the real ones; this file gives them CUDA's built-in names.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "emulator.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's
#undef __global__
#undef __device__
#undef __host__
#undef __shared__
#undef __grid_constant__
#undef __launch_bounds__
#undef __forceinline__
#define __global__
#define __device__
#define __host__
#define __shared__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline

// The toolkit's own types for 16 and 8 bits have host forms, which are used as they are.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

// The standard library uses this name for the attribute itself, so it is defined after the library's headers.
#include <algorithm>
#include <cmath>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#undef __noinline__
#define __noinline__

using emulator::blockDim, emulator::blockIdx, emulator::gridDim, emulator::threadIdx;

inline void __syncthreads() { emulator::barrier(); }
inline unsigned __shfl_xor_sync(unsigned mask, unsigned value, int distance) {
  return emulator::shuffle(mask, value, distance);
}
// NOLINTEND(bugprone-reserved-identifier)
inline int atomicExch(int* at, int value) { return std::exchange(*at, value); }

#define cudaLaunchKernelEx(config, kernel, arguments) \
  emulator::launch(*(config), [kernel, arguments] { kernel(arguments); })
