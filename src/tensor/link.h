// What carries collectives among the ranks: MPI for the host's memory, and NCCL for that of GPUs.
#pragma once

#include <functional>
#include <span>

#include "kinds/collective.h"

namespace mantissa::detail {

class Link {
 public:
  /// An operand. Only f32 and f64 can be summed.
  struct Span {
    char* data;
    DType dtype;
    Parts parts;

    char* part(int rank) const { return data + parts.start(rank) * size_of(dtype); }
    std::int64_t bytes(int rank) const { return parts.length(rank) * size_of(dtype); }
  };

  virtual ~Link() = default;
  /// All ranks must start the same collectives in the same order, and leave the memory alone until `finish`.
  virtual void start(CollectiveOp op, std::span<const Span> spans) = 0;
  /// Ends all that have been started. On a GPU it is the device that waits for them, and not the host.
  virtual void finish() = 0;
};

class GpuLink : public Link {
 public:
  /// Whether `start` now only adds to a graph.
  virtual bool is_capturing() const = 0;
  /// Waits until the device has done its part of every collective so far, which others may be waiting for.
  virtual void flush() = 0;
  /// Frees the communicator. All ranks must do so together, once no graph uses it.
  virtual void close() = 0;
};

/// Gives every rank the `bytes` of each, in order.
using Gather = std::function<void(const void* own, void* all, std::size_t bytes)>;

/// Connects the GPUs of all ranks, which must call it together. If NCCL cannot serve them, all get null, and the reason
/// in `obstacle`. Defined in src/cuda.
std::unique_ptr<GpuLink> connect_gpus(Device device, int rank, int size, const Gather& gather, std::string& obstacle);

}  // namespace mantissa::detail
