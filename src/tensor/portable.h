// What code needs in order to compile for every back end.
#pragma once

#include <cstring>

// Marks a formula that all back ends share. It is always inlined, so the linker never has to choose between copies
// that were built for different instruction sets.
#ifdef __CUDACC__
#define MANTISSA_SHARED __host__ __device__ __forceinline__
#else
#define MANTISSA_SHARED __attribute__((always_inline)) inline
#endif

namespace mantissa::detail {

template <class To, class From>
MANTISSA_SHARED To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
MANTISSA_SHARED constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
MANTISSA_SHARED constexpr T round_up(T a, T multiple) {
  return ceil_div(a, multiple) * multiple;
}

}  // namespace mantissa::detail
