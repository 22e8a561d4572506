// Applies an update rule to every element of one parameter, a vector at a time.
#pragma once

#include "narrow_moments.h"
#include "narrow_weight.h"

namespace mantissa::detail::cpu::MANTISSA_SIMD {

/// A block of a gradient, which is multiplied by the update's factors where it lies.
class Gradient {
 public:
  Gradient(const Call& call, const Array& array) : stream_(array) {
    for (const Array* factor : {call.in[kind::Update::unscale], call.in[kind::Update::clip]}) {
      if (factor && *factor->data<double>() != 1) factors_[count_++] = *factor->data<double>();
    }
  }

  bool has_factors() const { return count_ > 0; }

  template <class S>
  MANTISSA_SHARED const S* read(int64_t start, int64_t n, S* buffer) const {
    S* values = stream_.read<S>(start, n, buffer);
    for (int i = 0; i < count_; ++i) {
      fill_row(values, n, [&](int64_t at) { return Vec<S>::load(values + at) * factors_[i]; });
      round_run(stream_.dtype, n, values);
    }
    if (has_factors()) stream_.write<S>(start, n, values, buffer);
    return values;
  }

 private:
  Stream stream_;
  double factors_[2] = {};
  int count_ = 0;
};

/// One pass that reads the gradient, the weight and the moments, and writes the last two.
template <class S, class Rule>
void update_parameter(const Rule& rule, const Gradient& gradient, Operands state) {
  using Update = kind::Update;
  const int64_t count = state[Update::weight]->numel();
  // The weight and the two moments, unless they are narrow. A Stream reads an array of any dtype in blocks of S.
  const std::optional<NarrowMoments> moments =
      NarrowMoments::are_in(state) ? std::optional(NarrowMoments(state)) : std::nullopt;
  const Array* const arrays[3] = {state[Update::remainder] ? nullptr : state[Update::weight],
                                  moments ? nullptr : state[Update::first_moment],
                                  moments ? nullptr : state[Update::second_moment]};
  Stream streams[3];
  for (int s = 0; s < 3; ++s) {
    if (arrays[s]) streams[s] = Stream(*arrays[s]);
  }

  parallel_for(ceil_div(count, block), 4 * block, [&](int64_t begin, int64_t end) {
    const Rule local = rule;  // stores cannot change it, so its coefficients stay in registers
    std::optional<NarrowWeight> narrow;
    if (state[Update::remainder]) narrow.emplace(*state[Update::weight], *state[Update::remainder]);
    const Stream cast = state[Update::cast] ? Stream(*state[Update::cast]) : Stream();
    Buffer<S> buffers[4];
    for (int64_t start = begin * block; start < smaller(end * block, count); start += block) {
      const int64_t n = smaller(block, count - start);
      const S* g = gradient.read<S>(start, n, buffers[3]);
      S* at[3] = {buffers[0], moments ? buffers[1].values : nullptr, moments ? buffers[2].values : nullptr};
      for (int s = 0; s < 3; ++s) {
        if (arrays[s]) at[s] = streams[s].read<S>(start, n, buffers[s]);
      }
      if constexpr (is_float<S>) {
        if (narrow) narrow->load(start, n, at[0]);
        if (moments) moments->load(start, n, at + 1);
      }
      for (int64_t i = 0; i < n; i += lanes<S>) {
        Vec<S> w = Vec<S>::load(at[0] + i);
        Vec<S> first = at[1] ? Vec<S>::load(at[1] + i) : 0.0;
        Vec<S> second = at[2] ? Vec<S>::load(at[2] + i) : 0.0;
        local.apply(w, Vec<S>::load(g + i), first, second);
        // The moments of a dead unit decay until they stick among the subnormals, which some CPUs are very slow on.
        constexpr S faint = std::numeric_limits<S>::min() * 65536;
        const auto has_faded = abs(first) < faint;
        first = where(has_faded, 0.0, first);
        second = where(has_faded && second > 0.0 && second < faint, faint, second);
        w.store(at[0] + i);
        if (at[1]) first.store(at[1] + i);
        if (at[2]) second.store(at[2] + i);
      }
      if (cast.data) cast.store<S>(start, n, at[0]);
      for (int s = 0; s < 3; ++s) {
        if (arrays[s]) streams[s].write<S>(start, n, at[s], buffers[s]);
      }
      if constexpr (is_float<S>) {
        if (narrow) narrow->store(start, n, at[0]);
        if (moments) moments->store(start, n, at + 1);
      }
    }
  });
}

/// All that a skipped update does.
template <class S>
void apply_factors(const Gradient& gradient, int64_t count) {
  Buffer<S> buffer;
  for (int64_t start = 0; gradient.has_factors() && start < count; start += block)
    gradient.read<S>(start, smaller(block, count - start), buffer);
}

}  // namespace mantissa::detail::cpu::MANTISSA_SIMD
