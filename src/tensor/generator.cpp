#include "generator.h"

#include <atomic>

#include "kernels.h"
#include "philox.h"

namespace mantissa::detail {
namespace {

std::atomic<std::uint64_t> latest_seed{0};
std::atomic<std::uint64_t> unseeded_threads{0};

Array initial_state(std::uint64_t seed) {
  const std::uint64_t words[] = {seed, 0};
  return Array::from_host(words, {2}, DType::i64, Device::cpu());
}

Array& state_slot() {
  thread_local Array state;
  return state;
}

Array& state() {
  Array& slot = state_slot();
  // Draws never set the counter's high half, so these seeds repeat none of their numbers.
  if (!slot.defined()) slot = initial_state(philox(latest_seed, unseeded_threads++, 1).word[0]);
  return slot;
}

}  // namespace

void seed_generator(std::uint64_t seed) {
  latest_seed = seed;
  state_slot() = initial_state(seed);
}

const Array& generator_state(Device device) {
  Array& current = state();
  if (current.device() != device) current = transfer(current, device);
  return current;
}

Array save_generator() { return clone(state()); }

void restore_generator(const Array& saved) { copy_into(generator_state(saved.device()), saved); }

Array draw(RandomOp op, const Shape& shape, DType dtype, Device device, double first, double second) {
  return draw_from(generator_state(device), op, shape, dtype, first, second);
}

Array draw_from(const Array& state, RandomOp op, const Shape& shape, DType dtype, double first, double second) {
  Array result(shape, dtype, state.device());
  launch({.name = "random",
          .kind = Kind::random,
          .op = static_cast<int>(op),
          .compute = DType::f64,
          .out = {&result, &state},
          .scalars = {first, second}});
  return result;
}

}  // namespace mantissa::detail
