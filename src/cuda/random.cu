#include "../tensor/philox.h"
#include "kernel.cuh"

namespace mantissa::detail::cuda {
namespace {

struct Random {
  Draw draw;
  std::uint64_t* state;
};

__global__ void write_groups(MANTISSA_ARGUMENT Random r) {
  for (int64_t at = first_item(); at < r.draw.groups(); at += item_stride()) r.draw.write_group(r.state, at);
}

/// A kernel of its own, because every block of the other reads the counter.
__global__ void advance(MANTISSA_ARGUMENT Random r) {
  if (first_item() == 0) r.state[1] += r.draw.groups();
}

}  // namespace

void run_random(Context& gpu, const Call& call) {
  const Array& out = *call.out[0];
  const Random r{
      {static_cast<RandomOp>(call.op), out.dtype(), call.scalars[0], call.scalars[1], out.data(), out.numel()},
      call.out[1]->data<std::uint64_t>()};
  launch_threads(gpu, write_groups, r.draw.groups(), r);
  launch_threads(gpu, advance, 1, r);
}

}  // namespace mantissa::detail::cuda
