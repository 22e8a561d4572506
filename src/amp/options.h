// The options of `Precision`, and of its steps.
#pragma once

#include <functional>

#include "recipe.h"
#include "scaler.h"

namespace mantissa::amp {

/// Options of `Precision::step`.
struct StepOptions {
  double clip_norm = 0;   ///< the limit on the L2 norm of all gradients; 0 or less is off
  double clip_value = 0;  ///< the limit on each gradient value, applied first; 0 or less is off
  /// The weight of each micro-batch, such as its number of items. The closure takes the micro-batch's index.
  std::vector<double> micro_batches = {};
  /// Sees the unscaled gradients before they are checked and clipped, and may change them.
  std::function<void()> on_gradients = {};
  /// False leaves the loss scale to the next step, so that optimizers with losses of their own adjust it only once.
  bool adjust_scale = true;
};

/// How 16-bit weights keep updates that are too small for them.
enum class WeightUpdate : std::uint8_t {
  master,      ///< in an f32 copy: 4 more bytes for each weight
  kahan,       ///< in a bf16 running error: 2 more bytes
  stochastic,  ///< by rounding up or down at random, so that they count on average: no more bytes
};

/// The formats of FP8 operands.
enum class Fp8Format : std::uint8_t {
  hybrid,  ///< E4M3 for inputs and weights, and E5M2 for gradients
  e4m3,    ///< E4M3 for all
};

/// Where the scale of an FP8 operand comes from.
enum class Fp8Scaling : std::uint8_t {
  delayed,  ///< the largest magnitudes (amaxes) of earlier steps
  current,  ///< the operand's own amax, which takes one more pass and no state
};

/// Which amax of its history a delayed scale uses.
enum class AmaxRule : std::uint8_t { max, most_recent };

/// Options of `fp8-mixed`. An operand's scale is the format's largest value / (amax x 2^margin).
struct Fp8Options {
  Fp8Format format = Fp8Format::hybrid;
  Fp8Scaling scaling = Fp8Scaling::delayed;
  int margin = 0;
  std::int64_t history = 16;
  AmaxRule amax = AmaxRule::max;
};

/// Options of `Precision`. A mode ignores those that it has no use for, but for `scaler`, `simulate` and `recipe`.
struct PrecisionOptions {
  /// Replaces the default scaler of an fp16 mode. In any other mode, an enabled one is an error.
  std::optional<GradScaler> scaler = {};
  std::vector<std::string> allow = {};  ///< as in `AutocastOptions`, for the modes that autocast
  std::vector<std::string> deny = {};
  WeightUpdate weight_update = WeightUpdate::master;
  /// Sums, clips and applies the gradients of 16-bit weights in f32.
  bool master_gradients = false;
  /// Paths of modules or parameters, such as "0" or "head.bias", that stay in f32 among 16-bit weights.
  std::vector<std::string> exclude = {};
  Fp8Options fp8 = {};
  /// On a device that lacks the mode, warn once and run in fp32, instead of throwing.
  bool fall_back_to_fp32 = false;
  std::vector<std::string> keep_f32 = {};  ///< as in `AutocastOptions`, for every mode below fp32
  /// Formats to simulate in all products, as a short form of a recipe. The mode must be fp32.
  Simulation simulate = {};
  /// How products round their operands. The mode, which runs all else, is fp32 or one of 16 bits.
  std::optional<Recipe> recipe = {};
};

}  // namespace mantissa::amp
