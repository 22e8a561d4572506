// Collective operations on the host's memory. mpi.cpp has them, and in a build without MPI, alone.cpp.
#pragma once

#include <cstdlib>
#include <memory>

#include "../tensor/dtype.h"

namespace mantissa::detail {

class Transport {
 public:
  virtual ~Transport() = default;

  /// Gives every rank the `bytes` of each, in order.
  virtual void gather(const void* own, void* all, std::size_t bytes) = 0;
  /// A last `gather`. A rank that has failed waits only some seconds for the others, which may never come.
  virtual void say_farewell(const void* own, std::size_t bytes, bool has_failed) = 0;
  virtual void broadcast(void* data, std::size_t bytes) = 0;
  /// Sums f32 or f64 values in place, and gives every rank the same bits. `count` is a multiple of `size`.
  virtual void sum(void* values, std::int64_t count, DType dtype) = 0;

  int rank = 0, size = 1;
  int neighbours = 1;  // the ranks on this machine
};

/// Null if this process is alone.
std::unique_ptr<Transport> connect_ranks();

/// Whether mpirun or a scheduler has started this process as one of several.
inline bool is_launched() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}) {
    if (const char* size = std::getenv(name)) return std::atoi(size) > 1;
  }
  return std::getenv("PMIX_RANK") != nullptr;
}

}  // namespace mantissa::detail
