// NCCL, as a table of functions. It is loaded at the first exchange among GPUs, so that Mantissa builds and runs
// without it. These few declarations are those of its binary interface, which is the same throughout version 2.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <string>

namespace mantissa::detail::cuda {

struct Nccl {
  using Status = int;
  static constexpr Status success = 0;
  using Communicator = struct NcclCommunicator*;
  struct Id {
    char bytes[128];
  };
  enum Type : int { u8 = 1, f32 = 7, f64 = 8 };
  enum Op : int { sum = 0 };

  Status (*GetVersion)(int* version);
  const char* (*GetErrorString)(Status);
  Status (*GetUniqueId)(Id*);
  Status (*CommInitRank)(Communicator*, int size, Id, int rank);
  Status (*CommDestroy)(Communicator);
  Status (*GroupStart)();
  Status (*GroupEnd)();
  Status (*AllReduce)(const void* from, void* to, std::size_t count, Type, Op, Communicator, cudaStream_t);
  Status (*ReduceScatter)(const void* from, void* to, std::size_t each, Type, Op, Communicator, cudaStream_t);
  Status (*Reduce)(const void* from, void* to, std::size_t count, Type, Op, int root, Communicator, cudaStream_t);
  Status (*AllGather)(const void* from, void* to, std::size_t each, Type, Communicator, cudaStream_t);
  Status (*Broadcast)(const void* from, void* to, std::size_t count, Type, int root, Communicator, cudaStream_t);

  std::string obstacle;  ///< why it cannot be used, if so
};

/// The table. Tests set `nccl_stand_in` before its first use, and then the library is not loaded.
const Nccl& nccl();
inline const Nccl* nccl_stand_in = nullptr;

}  // namespace mantissa::detail::cuda
