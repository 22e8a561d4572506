// The search for a step length along a line. It sees only numbers.
#pragma once

#include <functional>

namespace mantissa::detail {

/// The loss and its slope at a distance along the line. The loss is infinite where anything was not finite.
struct LinePoint {
  double step = 0;
  double loss = 0;
  double slope = 0;
};

struct LineResult {
  LinePoint point;  ///< the start itself, if no point was better
  double promise;   ///< how far the slopes say that the loss could fall along this line
};

/// Looks for a point that meets the strong Wolfe conditions, beginning at `first_step`. Changes of the loss up to
/// `noise` count as rounding, and there the slopes decide. If no point meets both conditions, returns the lowest one.
LineResult strong_wolfe(const std::function<LinePoint(double)>& evaluate, const LinePoint& start, double first_step,
                        double noise);

/// Takes `step`, shortened until the loss is finite.
LineResult first_finite(const std::function<LinePoint(double)>& evaluate, const LinePoint& start, double step);

}  // namespace mantissa::detail
