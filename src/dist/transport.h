// Collectives on the host's memory. mpi.cpp has them, and in a build without MPI, alone.cpp.
#pragma once

#include <cstdlib>
#include <cstring>
#include <memory>
#include <optional>

#include "../tensor/link.h"

namespace mantissa::detail {

/// As it stands, this serves a process that is the only rank.
class Transport : public Link {
 public:
  void start(CollectiveOp /*op*/, std::span<const Span> /*spans*/) override {}
  void finish() override {}

  /// Gives every rank the `bytes` of each, in order.
  virtual void gather(const void* own, void* all, std::size_t bytes) { std::memcpy(all, own, bytes); }
  /// A last `gather`, which says whether it ended. A rank that has failed waits only some seconds for the others, which
  /// may never come.
  virtual bool say_farewell(const void* own, void* all, std::size_t bytes, bool /*has_failed*/) {
    return gather(own, all, bytes), true;
  }
  virtual void broadcast(void* /*data*/, std::size_t /*bytes*/) {}
  /// Leaves MPI running for good, because ending it would wait for ranks that are stuck. mpirun ends them at our exit.
  virtual void abandon() {}

  int rank = 0, size = 1;
  int local_rank = 0, neighbours = 1;  // among the ranks on this machine
};

/// `communicator` is the bytes of the host's `MPI_Comm`, or is empty for all the processes that were launched.
std::unique_ptr<Transport> connect_ranks(std::span<const std::byte> communicator);

/// How many processes mpirun or a scheduler says that it has started.
inline std::optional<int> launched_size() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}) {
    if (const char* size = std::getenv(name)) return std::atoi(size);
  }
  return {};
}

/// Whether this process may be one of several. Some launchers tell each only its rank.
inline bool is_launched() { return launched_size() ? launched_size() > 1 : std::getenv("PMIX_RANK") != nullptr; }

}  // namespace mantissa::detail
