#include "allocations.h"

#if defined(__GLIBC__) && !defined(MANTISSA_SANITIZED)
// NOLINTBEGIN(bugprone-reserved-identifier): glibc's own names for what these replace
extern "C" void* __libc_malloc(std::size_t);
extern "C" void* __libc_memalign(std::size_t, std::size_t);
// NOLINTEND(bugprone-reserved-identifier)
extern "C" void* malloc(std::size_t size) noexcept {
  return ++allocations == failing_allocation ? nullptr : __libc_malloc(size);
}
extern "C" void* aligned_alloc(std::size_t alignment, std::size_t size) noexcept {
  return ++allocations == failing_allocation ? nullptr : __libc_memalign(alignment, size);
}
#endif

// A sanitizer would end the program at an allocation that is too large, where Mantissa is to throw.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" const char* __asan_default_options() { return "allocator_may_return_null=1"; }
extern "C" const char* __tsan_default_options() { return "allocator_may_return_null=1"; }
// NOLINTEND(bugprone-reserved-identifier)
