// The choices in rounding to a format, which both `quantize` and its kernel name.
#pragma once

#include <cstdint>

namespace mantissa {

/// Which of the two neighbouring values of a format a number becomes.
enum class Rounding : std::uint8_t {
  nearest,      ///< with ties to even
  toward_zero,  ///< so a finite number never overflows
  stochastic,   ///< either, with the chances that make the mean exact; it draws from the thread's generator
};

/// How a block of values gets its scale from its largest magnitude, its amax. Values saturate within a block.
enum class BlockScale : std::uint8_t {
  none,
  floor,     ///< the OCP's rule: the power of two that puts the amax in the format's top binade, where it may saturate
  round_up,  ///< the least scale at which nothing saturates
  nearest,   ///< the scale that is nearest to amax / the format's largest value
};

}  // namespace mantissa
