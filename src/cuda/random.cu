#include "../tensor/philox.h"
#include "kernel.cuh"

namespace mantissa::detail::cuda {
namespace {

struct Random {
  Draw draw;
  std::uint64_t* state;
};

__global__ void write_pairs(MANTISSA_ARGUMENT Random r) {
  for (int64_t pair = first_item(); pair < r.draw.pairs(); pair += item_stride()) r.draw.write_pair(r.state, pair);
}

/// A kernel of its own, because every block of the other reads the counter.
__global__ void advance(MANTISSA_ARGUMENT Random r) {
  if (first_item() == 0) r.state[1] += r.draw.pairs();
}

}  // namespace

void run_random(Context& gpu, const Call& call) {
  const Array& out = *call.out[0];
  const Random r{
      {static_cast<RandomOp>(call.op), out.dtype(), call.scalars[0], call.scalars[1], out.data(), out.numel()},
      call.out[1]->data<std::uint64_t>()};
  launch_threads(gpu, write_pairs, r.draw.pairs(), r);
  launch_threads(gpu, advance, 1, r);
}

}  // namespace mantissa::detail::cuda
