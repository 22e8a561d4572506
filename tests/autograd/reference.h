// A slow and obvious array of doubles. The op table says with it what each op should give.
#pragma once

#include "support/testing.h"

using Index = Shape;

struct Reference {
  Shape shape;
  Values data;

  /// The value at an index, which may have more axes: this array broadcasts to it.
  double operator()(const Index& index) const;
};
using References = std::vector<Reference>;

/// The array whose value at each index is `value(index)`.
Reference tabulate(const Shape& shape, const std::function<double(const Index&)>& value);

/// The shape that all of `arrays` broadcast to.
Shape common_shape(const References& arrays);

/// `index`, or a shape, with one entry replaced.
Index with(Index index, int64_t axis, int64_t value);

/// The values along one axis through `index`.
Values line(const Reference& x, const Index& index, int64_t axis);

/// Applies `fold` to the values that differ only along `axes`, in row-major order. No axes means all.
Reference reduced(const Reference& x, const Axes& axes, bool keepdim, const std::function<double(const Values&)>& fold);

double total(const Values& list);
double average(const Values& list);
double log_sum_exp(const Values& list);
