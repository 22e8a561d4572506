#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <exception>
#include <memory>

#ifdef _OPENMP
#include <omp.h>
#include <sched.h>
#endif

#include "../tensor/float_mode.h"
#include "../tensor/message.h"
#include "../tensor/process.h"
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
  if (detail::has_lost_threads()) return 1;  // a parallel region would wait for them for ever
  const int chosen = chosen_threads;
  return chosen > 0 ? chosen : detail::cpu::default_threads();
#else
  return 1;
#endif
}

namespace detail::cpu {

constexpr std::int64_t work_per_thread = 16384;  // a few microseconds, which is what waking a thread costs

#ifdef _OPENMP
/// The cores that this thread may run on now. LLVM's OpenMP counts them only once, so the system is asked, unless
/// OpenMP itself has bound the thread to one of them.
static int cores_in_affinity() {
#ifdef __linux__
  cpu_set_t allowed;
  if (omp_get_proc_bind() == omp_proc_bind_false && sched_getaffinity(0, sizeof allowed, &allowed) == 0)
    return CPU_COUNT(&allowed);
#endif
  return omp_get_num_procs();
}
#endif

int default_threads() {
#ifdef _OPENMP
  static const bool is_given = std::getenv("OMP_NUM_THREADS") != nullptr;
  static const int quota = cores_in_quota();
  // OpenMP's own default is from the start of the program, and the host may have narrowed its affinity since.
  return is_given ? omp_get_max_threads() : std::min({omp_get_max_threads(), cores_in_affinity(), quota});
#else
  return 1;
#endif
}

namespace {

/// `get_num_threads`, for kernels. The default takes a system call, so they look it up only now and then.
int recent_num_threads() {
  static constinit thread_local int threads = 0;
  static constinit thread_local unsigned uses = 0;
  if (chosen_threads > 0 || has_lost_threads()) return get_num_threads();
  if (uses++ % 64 == 0) threads = default_threads();
  return threads;
}

}  // namespace

int threads_for(std::int64_t work) {
  if (work < 2 * work_per_thread) return 1;
#ifdef _OPENMP
  if (omp_in_parallel()) return 1;
#endif
  return static_cast<int>(std::min<std::int64_t>(recent_num_threads(), work / work_per_thread));
}

// Each thread starts on a range of its own, which its cache may hold from the kernel before. Large work comes in
// pieces, so that a thread which is done can help one whose core is slower or shared.
void run_in_parallel([[maybe_unused]] int threads, std::int64_t count, [[maybe_unused]] std::int64_t work,
                     void (*call)(const void*, std::int64_t, std::int64_t), const void* body) {
#ifdef _OPENMP
  struct alignas(64) Counter {
    std::atomic<std::int64_t> taken{0};
  };
  const std::int64_t pieces = std::clamp<std::int64_t>(std::min(count, work / (8 * work_per_thread)) / threads, 1, 16);
  const Scratch scratch(threads * sizeof(Counter));
  Counter* counters = scratch.as<Counter>();
  std::uninitialized_default_construct_n(counters, threads);
  std::exception_ptr failure;  // an exception must not leave a parallel region
#pragma omp parallel num_threads(threads)
  try {
    const DefaultFloatMode mode;  // OpenMP's threads also serve the host, and may be in any mode
    for (int i = 0; i < (pieces > 1 || omp_get_num_threads() < threads ? threads : 1); ++i) {
      const int owner = (omp_get_thread_num() + i) % threads;
      for (std::int64_t piece = 0; (piece = counters[owner].taken++) < pieces;) {
        const std::int64_t begin = count * (owner * pieces + piece) / (threads * pieces);
        const std::int64_t end = count * (owner * pieces + piece + 1) / (threads * pieces);
        if (begin < end) call(body, begin, end);
      }
    }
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
