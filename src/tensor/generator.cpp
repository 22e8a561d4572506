#include "generator.h"

#include <algorithm>
#include <atomic>
#include <deque>

#include "kernels.h"
#include "philox.h"
#include "process.h"
#include "program/recorder.h"

namespace mantissa::detail {
namespace {

std::atomic<std::uint64_t> latest_seed{0};
std::atomic<std::uint64_t> unseeded_threads{0};

Array initial_state(std::uint64_t seed, Device device) {
  const std::uint64_t words[] = {seed, 0};
  return Array::from_host(words, {2}, DType::i64, device);
}

/// The state has one fixed place on each device, which recorded programs can point to, and is current in one of them.
struct Generator {
  std::deque<Array> places;
  const Array* current = nullptr;

  void set(const Array& state) {
    const auto place = std::ranges::find(places, state.device(), &Array::device);
    if (place != places.end()) copy_into(*place, state);
    current = place != places.end() ? &*place : &places.emplace_back(state);
  }
};

Generator& this_generator() { return of_this_thread<Generator>(); }

/// Where the state is, or during a recording, where it has to be.
Device usual_device() { return recorder() ? recorder()->device().value_or(generator_device()) : generator_device(); }

}  // namespace

Device generator_device() {
  const Array* current = this_generator().current;
  return current ? current->device() : Device::cpu();
}

void seed_generator(std::uint64_t seed) {
  latest_seed = seed;
  if (recorder()) return restore_generator(initial_state(seed, usual_device()));
  this_generator().set(initial_state(seed, Device::cpu()));
}

const Array& generator_state(Device device) {
  Generator& generator = this_generator();
  const Unrecorded at_once;
  // Draws never set the counter's high half, so these seeds repeat none of their numbers.
  if (!generator.current)
    generator.set(initial_state(philox(latest_seed, unseeded_threads++, 1).word[0], Device::cpu()));
  if (generator.current->device() != device) generator.set(transfer(*generator.current, device));
  if (Recorder* recording = at_once.previous()) {  // a replay must bring the state there too, and be on this thread
    recording->guard(&generator, [device, place = generator.current] { return &generator_state(device) == place; });
  }
  return *generator.current;
}

Array save_generator() { return clone(generator_state(usual_device())); }

void restore_generator(const Array& saved) { copy_into(generator_state(saved.device()), saved); }

Array draw(RandomOp op, const Shape& shape, DType dtype, Device device, double first, double second) {
  return draw_from(generator_state(device), op, shape, dtype, first, second);
}

Array draw_from(const Array& state, RandomOp op, const Shape& shape, DType dtype, double first, double second) {
  Array result(shape, dtype, state.device());
  launch({"random", kind::Random{op, first, second}, DType::f64, {&result, &state}});
  return result;
}

}  // namespace mantissa::detail
