// State that has to outlast what the host's process does: it may fork, and it may run ops in the destructors of its
// static and thread-local objects. For that reason, too, no static object of the library has a destructor.
#pragma once

#include <cstdint>
#include <mutex>
#include <utility>

namespace mantissa::detail {

/// What all threads share. A thread that holds the mutex of one may lock only those that come after it.
enum class Shared : std::uint8_t { pinned_modules, snapshots, weight_casts, warning_handler, buffers };

/// `fork` waits for all of these, because a child could never unlock one that another thread was holding.
std::mutex& mutex_of(Shared state);

/// Whether this process was forked from one that had started threads. It has none of them, though OpenMP thinks it has.
bool has_lost_threads();

/// Something to do when a thread ends, after the destructors of its thread-local objects. The thread that ends the
/// process never does it, because static destructors are still to come.
struct ThreadEnd {
  void (*action)();
  ThreadEnd* next = nullptr;

  void schedule();
};

/// This thread's own T. Unlike a `thread_local` T, it is still there while the host's destructors run.
template <class T>
T& of_this_thread() {
  static constinit thread_local T* object = nullptr;
  static constinit thread_local ThreadEnd end{[] { delete std::exchange(object, nullptr); }};
  if (!object) {
    object = new T;
    end.schedule();
  }
  return *object;
}

}  // namespace mantissa::detail
