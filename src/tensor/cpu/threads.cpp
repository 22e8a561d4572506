#include <algorithm>
#include <atomic>
#include <exception>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "../message.h"
#include "runtime.h"

namespace mantissa {
namespace {
constexpr int most_threads = 1024;
std::atomic<int> chosen_threads{0};  // kept here, so that the host's own OpenMP setting is left alone
}  // namespace

void set_num_threads(int count) {
  if (count < 1 || count > most_threads) {
    detail::fail("set_num_threads", "the count must be from 1 to ", most_threads, ", but is ", count);
  }
  chosen_threads = count;
}

int get_num_threads() {
#ifdef _OPENMP
  const int chosen = chosen_threads;
  return chosen > 0 ? chosen : omp_get_max_threads();
#else
  return 1;
#endif
}

namespace detail::cpu {

int threads_for(std::int64_t work) {
  constexpr std::int64_t work_per_thread = 16384;  // a few microseconds, which is what waking a thread costs
  if (work < 2 * work_per_thread) return 1;
#ifdef _OPENMP
  if (omp_in_parallel()) return 1;
#endif
  return static_cast<int>(std::min<std::int64_t>(get_num_threads(), work / work_per_thread));
}

void run_in_parallel([[maybe_unused]] int threads, std::int64_t count,
                     void (*call)(const void*, std::int64_t, std::int64_t), const void* body) {
#ifdef _OPENMP
  std::exception_ptr failure;  // an exception must not leave a parallel region
#pragma omp parallel num_threads(threads)
  try {
    const std::int64_t begin = count * omp_get_thread_num() / omp_get_num_threads();
    const std::int64_t end = count * (omp_get_thread_num() + 1) / omp_get_num_threads();
    if (begin < end) call(body, begin, end);
  } catch (...) {
#pragma omp critical(mantissa_failure)
    failure = std::current_exception();
  }
  if (failure) std::rethrow_exception(failure);
#else
  call(body, 0, count);
#endif
}

}  // namespace detail::cpu
}  // namespace mantissa
