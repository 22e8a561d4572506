#include "line_search.h"

#include <algorithm>
#include <cmath>
#include <optional>

namespace mantissa::detail {
namespace {

constexpr double enough_decrease = 1e-4;  // of what the starting slope predicts
constexpr double flat_enough = 0.9;       // of the starting slope
constexpr int most_trials = 40;

/// The minimum of the cubic through two points with their slopes, or NaN. If rounding has swallowed the difference of
/// their losses, it is the zero of the line through their slopes.
double interpolate(const LinePoint& a, const LinePoint& b, double noise) {
  const double width = b.step - a.step;
  if (std::abs(b.loss - a.loss) <= noise) return a.step - a.slope * width / (b.slope - a.slope);
  const double bend = a.slope + b.slope - 3 * (b.loss - a.loss) / width;
  const double size = std::max({std::abs(bend), std::abs(a.slope), std::abs(b.slope)});  // keeps the squares in range
  const double root =
      std::copysign(size * std::sqrt(bend / size * (bend / size) - a.slope / size * (b.slope / size)), width);
  return b.step - width * (b.slope + root - bend) / (b.slope - a.slope + 2 * root);
}

}  // namespace

LineResult strong_wolfe(const std::function<LinePoint(double)>& evaluate, const LinePoint& start, double first_step,
                        double noise) {
  // `low` is the best point so far. Once there is a `high`, a minimum lies between the two.
  LinePoint low = start;
  std::optional<LinePoint> high;
  double promise = INFINITY;
  double step = first_step;
  double reach = 4;     // how far to extrapolate, and
  double retreat = 10;  // how far to back away from inf; both grow, so that a scale that is far off costs few trials
  double last_width = INFINITY;

  for (int trial = 0; trial < most_trials; ++trial) {
    const LinePoint point = evaluate(step);
    const bool finite = std::isfinite(point.loss);
    if (finite && point.slope > start.slope) {  // the depth of the parabola with these two slopes
      promise = std::min(promise, start.slope / (start.slope - point.slope) * -start.slope * step / 2);
    }

    const bool in_noise = std::abs(point.loss - start.loss) <= noise;
    const bool lower = finite && (in_noise ? point.loss <= low.loss + noise
                                           : point.loss <= start.loss + enough_decrease * step * start.slope &&
                                                 point.loss < low.loss + noise);
    if (lower && std::abs(point.slope) <= -flat_enough * start.slope) return {point, promise};

    const LinePoint before = low;
    if (!lower) {
      high = point;
    } else {
      if (point.slope * (point.step - low.step) >= 0) high = low;  // it has passed the minimum
      low = point;
    }

    if (!high) {
      const double guess = interpolate(before, low, noise);
      step = guess > step ? std::clamp(guess, 2 * step, reach * step) : reach * step;
      reach = std::min(reach * 4, 1e4);
      continue;
    }
    const double width = high->step - low.step;
    if (std::abs(width) <= 1e-12 * std::max(low.step, high->step)) break;
    double fraction = 0.5;
    if (!std::isfinite(high->loss)) {
      fraction = low.step > 0 ? 0.25 : 1 / retreat;
      retreat = std::min(retreat * 4, 1e8);
    } else if (const double guess = (interpolate(low, *high, noise) - low.step) / width;
               guess == guess && std::abs(width) <= 0.7 * last_width) {
      // A far end that towers over the near one makes a cubic timid, so from the start, trust a parabola if it is
      // shorter.
      const double parabola = -low.slope * width / (2 * (high->loss - low.loss - low.slope * width));
      fraction = low.step == 0 && parabola > 0 && parabola < guess ? std::sqrt(guess * parabola) : guess;
      fraction = std::clamp(fraction, low.step == 0 ? 1e-3 : 0.1, 0.9);
    }
    last_width = std::abs(width);
    step = low.step + fraction * width;
  }
  return {low.loss < start.loss - noise ? low : start, promise};
}

LineResult first_finite(const std::function<LinePoint(double)>& evaluate, const LinePoint& start, double step) {
  for (int trial = 0; trial < most_trials; ++trial, step /= 4) {
    if (const LinePoint point = evaluate(step); std::isfinite(point.loss)) return {point, INFINITY};
  }
  return {start, INFINITY};
}

}  // namespace mantissa::detail
