// What CPU kernels need besides arithmetic: memory and threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "../tensor/backend.h"
#include "../tensor/element.h"

namespace mantissa::detail::cpu {

/// Memory for arrays. Freed buffers are kept for reuse, up to a bound, because faulting in fresh pages can cost more
/// than the kernel that fills them.
void* allocate_buffer(std::size_t bytes);
void release_buffer(void* data, std::size_t bytes) noexcept;
void release_cached_buffers();

struct BufferUsage {
  std::size_t live = 0;
  std::size_t cached = 0;
  std::size_t peak = 0;  ///< of the live bytes
};
/// The bytes in buffers large enough to be cached.
BufferUsage buffer_usage();

/// Working memory for one scope, aligned for vectors. It comes from a per-thread stack, which stays in that core's
/// cache.
class Scratch {
 public:
  explicit Scratch(std::size_t bytes);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  template <class T>
  [[gnu::always_inline]] T* as() const {
    return static_cast<T*>(data_);
  }

 private:
  void* data_;
  std::size_t bytes_;
  bool on_stack_;
};

/// How many cores' time the process's control groups allow it, rounded up, or INT_MAX. Their files lie under `root`.
int cores_in_quota(const std::string& root = "");

/// How many threads kernels use until `set_num_threads` is called.
int default_threads();

/// How many threads are worth waking for `work`, counted in simple operations on one element.
int threads_for(std::int64_t work);

void run_in_parallel(int threads, std::int64_t count, std::int64_t work,
                     void (*call)(const void*, std::int64_t, std::int64_t), const void* body);

/// Calls `body(begin, end)` on ranges that cover [0, count). No result may depend on where the ranges are cut.
template <class Body>
void parallel_for(std::int64_t count, std::int64_t work_per_item, const Body& body) {
  const int threads = count > 1 ? threads_for(count * work_per_item) : 1;
  if (threads == 1) return body(std::int64_t{0}, count);
  run_in_parallel(
      threads, count, count * work_per_item,
      [](const void* erased, std::int64_t begin, std::int64_t end) { (*static_cast<const Body*>(erased))(begin, end); },
      &body);
}

// Kernels that gain nothing from vectors, and so are built once.
void run(const kind::Gather& op, const Call& call);
void run(const kind::Scatter& op, const Call& call);
void run(const kind::ScatterAdd& op, const Call& call);
void run(const kind::Order& op, const Call& call);
void run(const kind::Require& op, const Call& call);
void run(const kind::Routine& op, const Call& call);
void run(const kind::Collective& op, const Call& call);

/// Whether the chosen instruction set has the AVX-512 BF16 dot product, and whether it has AMX's tiles too.
bool uses_bf16_dot_product();
bool uses_amx();

}  // namespace mantissa::detail::cpu
