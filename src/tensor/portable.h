// What code needs in order to compile for every back end.
#pragma once

#include <cstdint>
#include <cstring>

// Marks a formula that all back ends share. It is always inlined, so the linker never has to choose between copies
// that were built for different instruction sets.
#ifdef __CUDACC__
#define MANTISSA_SHARED __host__ __device__ __forceinline__
#else
#define MANTISSA_SHARED __attribute__((always_inline)) inline
#endif

// The same, for a function that only the host runs.
#define MANTISSA_HOST __attribute__((always_inline)) inline

// Unrolls the next loop, of up to 16 turns, so that the arrays that it indexes can stay in registers.
#if defined(__CUDA_ARCH__)
#define MANTISSA_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define MANTISSA_UNROLL
#else
#define MANTISSA_UNROLL _Pragma("GCC unroll 16")
#endif

namespace mantissa::detail {

template <class To, class From>
MANTISSA_SHARED To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof to);
  return to;
}

/// a / b, for numbers that are not negative. A GPU divides 32 bits many times faster than 64.
MANTISSA_SHARED std::int64_t quotient(std::int64_t a, std::int64_t b) {
  return (a | b) >> 32 == 0 ? static_cast<std::uint32_t>(a) / static_cast<std::uint32_t>(b) : a / b;
}

template <class T>
MANTISSA_SHARED T smaller(T a, T b) {
  return a < b ? a : b;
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
