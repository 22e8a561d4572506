// What the norm kernels of all back ends share.
#pragma once

#include <cmath>

#include "call.h"
#include "layout.h"

namespace mantissa::detail {

/// The operands of a `normalize` call. A layout with no data is absent.
struct Normalization {
  MANTISSA_HOST explicit Normalization(const Call& call)
      : centres(static_cast<NormalizeOp>(call.op) != NormalizeOp::rms),
        per_row(static_cast<NormalizeOp>(call.op) == NormalizeOp::batch),
        eps(call.scalars[0]) {
    const bool backward = call.variant == 1;
    const Array& statistics_array = *(backward ? call.in[2] : call.out[1]);
    rows = statistics_array.shape()[1];
    n = call.in[0]->numel() / rows;
    statistics = statistics_array.data();
    x = Layout(*call.in[0]);
    if (call.in[1]) weight = Layout(*call.in[1]);
    if (call.out[0]) out = Layout(*call.out[0]);
    if (!backward && call.in[2]) bias = Layout(*call.in[2]);
    if (backward) g = Layout(*call.in[3]);
    if (backward && call.out[1]) {
      sums = call.out[1]->data();
      parts = call.out[1]->shape()[0];
    }
  }

  /// 1 / the standard deviation. A variance that overflowed gives NaN, because 0 would hide it.
  template <class S>
  MANTISSA_SHARED S inverse_deviation(S variance) const {
    const S padded = variance + static_cast<S>(eps);
    if constexpr (std::is_same_v<S, float>) return 1 / ::sqrtf(padded) + variance * 0;
    return static_cast<S>(1 / ::sqrt(double{padded}) + variance * 0);
  }

  bool centres, per_row;
  double eps;
  std::int64_t rows, n, parts = 0;
  Layout x{}, weight{}, bias{}, g{}, out{};
  void* statistics;  // these two are in the compute type
  void* sums = nullptr;
};

}  // namespace mantissa::detail
