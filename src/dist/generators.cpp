#include "generators.h"

#include "../autograd/ops/creation.h"
#include "../autograd/ops/ops.h"
#include "../autograd/tensor_state.h"
#include "../tensor/generator.h"
#include "../tensor/program/recorder.h"

namespace mantissa::detail {

Tensor Generators::separate() const {
  Tensor before = wrap(save_generator());
  const Tensor counter = wrap(generator_state(before.device()))[1];
  counter += offset();
  return before;
}

Tensor Generators::own_state(Device device) const {
  Tensor state = mantissa::clone(wrap(generator_state(device)));
  const Tensor counter = state[1];
  counter.copy_(where(counter >= offset(), counter - offset(), counter));  // the closure may have seeded
  return state;
}

void Generators::level(const Tensor& all) {
  const Tensor seeds = select(all, 1, 0), counters = select(all, 1, 1);
  auto go_farthest = [&](const Tensor& state, int rank) {
    state[0].copy_(seeds[rank]);
    state[1].copy_(max(where(seeds == seeds[rank], counters, 0)));
  };
  Tensor& aside = put_aside_[all.device().index()];
  if (const Unrecorded at_once; !aside.defined()) aside = zeros({3}, DType::i64, all.device());
  go_farthest(aside, rank_);
  aside[2].copy_(seeds[rank_] != seeds[0]);
  go_farthest(wrap(generator_state(all.device())), 0);
}

void Generators::give_back(Device device) {
  const Tensor &aside = put_aside_.at(device.index()), state = wrap(generator_state(device));
  state.copy_(where(aside[2] != 0, slice(aside, 0, 0, 2), state));
}

}  // namespace mantissa::detail
