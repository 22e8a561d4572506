// What tests see of the stand-in for NCCL.
#pragma once

#include <cstdint>

#include "cuda/nccl.h"

namespace emulator {

mantissa::detail::cuda::Nccl& nccl_stand_in();
/// How many groups it has taken.
extern std::int64_t nccl_groups;

}  // namespace emulator
