// The state of the random number generator. Each thread has its own, so threads are reproducible independently.
#pragma once

#include "backend.h"

namespace mantissa::detail {

/// Restarts this thread's generator. Threads that never seed theirs derive a seed from the latest one.
void seed_generator(std::uint64_t seed);

/// This thread's state, i64 {seed, counter}, on `device`. It moves to whichever device draws.
const Array& generator_state(Device device);

/// Where the state is now.
Device generator_device();

/// A copy of the state, from wherever it is, and its reverse.
Array save_generator();
void restore_generator(const Array& saved);

/// Draws a new array. `first` and `second` are the range, or the mean and the standard deviation.
Array draw(RandomOp op, const Shape& shape, DType dtype, Device device, double first, double second);
/// The same from a state of one's own, which it advances.
Array draw_from(const Array& state, RandomOp op, const Shape& shape, DType dtype, double first, double second);

}  // namespace mantissa::detail
