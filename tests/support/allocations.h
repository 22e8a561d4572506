// Counts the heap allocations of the process, and can make one fail. It needs glibc, and no sanitizer.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstdlib>

#if defined(__GLIBC__) && !defined(MANTISSA_SANITIZED)
constexpr bool counts_allocations = true;
#else
constexpr bool counts_allocations = false;
#endif

inline std::atomic<std::int64_t> allocations{0};
/// The allocation that brings the count to this gets null.
inline std::atomic<std::int64_t> failing_allocation{-1};
