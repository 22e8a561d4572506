// Kernels over a sliding window: pooling, and the unfolding that turns a convolution into products for cuBLASLt.
// Every thread gathers its own elements of the output, so nothing needs atomics.
#include <algorithm>

#include "../tensor/kernels.h"
#include "pack.cuh"

namespace mantissa::detail::cuda {
namespace {

/// A position in a stack of planes.
struct Spot {
  int64_t plane, row, column;

  __device__ Spot(int64_t index, int64_t height, int64_t width) {
    const int64_t line = quotient(index, width);
    plane = quotient(line, height);
    row = line - plane * height;
    column = index - line * width;
  }
};

/// Images of height x width, and results of rows x columns.
struct Sliding {
  Window window;
  int64_t height, width, rows, columns;
  int64_t count = 0;  // of the threads' items
  Flat from{}, to{}, choices{};
  int64_t images = 0, channels = 0;  // of a convolution
  bool chooses = false;

  /// The offset in its plane of the pixel that a tap of a result's window reads, or -1 in the padding.
  __device__ int64_t pixel(const Spot& result, int64_t i, int64_t j) const {
    const int64_t row = window.down.pixel(result.row, i);
    const int64_t column = window.across.pixel(result.column, j);
    return row >= 0 && row < height && column >= 0 && column < width ? row * width + column : -1;
  }

  /// Sums `term(offset of a result in its plane, tap)` over the windows that read a pixel.
  template <class S, class Term>
  __device__ S over_readers(const Spot& pixel, const Term& term) const {
    S total = 0;
    for (int i = 0; i < window.down.size; ++i) {
      const int64_t row = window.down.place(pixel.row, i, rows);
      for (int j = 0; row >= 0 && j < window.across.size; ++j) {
        const int64_t column = window.across.place(pixel.column, j, columns);
        if (column >= 0) total += term(row * columns + column, int64_t{i} * window.across.size + j);
      }
    }
    return total;
  }
};

/// Images [N, C, H, W] to windows [C, taps, N, H', W']. A thread takes all the taps of a window.
template <class S>
__global__ void unfold(MANTISSA_ARGUMENT Sliding s) {
  const int64_t line = s.images * s.rows * s.columns;
  for (int64_t at = first_item(); at < s.count; at += item_stride()) {
    const Spot result(at, s.rows, s.columns);
    const int64_t channel = quotient(result.plane, s.images);
    const int64_t plane = (result.plane - channel * s.images) * s.channels + channel;
    int64_t to = at + channel * (s.window.taps() - 1) * line;
    for (int i = 0; i < s.window.down.size; ++i) {
      for (int j = 0; j < s.window.across.size; ++j, to += line) {
        const int64_t pixel = s.pixel(result, i, j);
        store(s.to, to, pixel < 0 ? S{0} : load<S>(s.from, plane * s.height * s.width + pixel));
      }
    }
  }
}

/// Its transpose.
template <class S>
__global__ void fold(MANTISSA_ARGUMENT Sliding s) {
  for (int64_t at = first_item(); at < s.count; at += item_stride()) {
    const Spot pixel(at, s.height, s.width);
    const int64_t image = quotient(pixel.plane, s.channels);
    const int64_t first_tap = (pixel.plane - image * s.channels) * s.window.taps();
    store(s.to, at, s.over_readers<S>(pixel, [&](int64_t result, int64_t tap) {
      return load<S>(s.from, ((first_tap + tap) * s.images + image) * s.rows * s.columns + result);
    }));
  }
}

template <class S>
__global__ void take(MANTISSA_ARGUMENT Sliding s) {
  for (int64_t at = first_item(); at < s.count; at += item_stride()) {
    const Spot result(at, s.rows, s.columns);
    int64_t choice = s.choices.data && !s.chooses ? load<int64_t>(s.choices, at) : -1;
    S value = 0;
    for (int64_t i = 0, tap = 0; i < s.window.down.size; ++i) {
      for (int64_t j = 0; j < s.window.across.size; ++j, ++tap) {
        const int64_t pixel = s.pixel(result, i, j);
        if (pixel < 0) continue;
        const S next = load<S>(s.from, result.plane * s.height * s.width + pixel);
        if (s.chooses && (choice < 0 || (!(next <= value) && value == value))) choice = tap;
        value = !s.choices.data ? value + next : choice == tap ? next : value;
      }
    }
    store(s.to, at, s.choices.data ? value : value / static_cast<S>(s.window.taps()));
    if (s.chooses) store(s.choices, at, choice);
  }
}

template <class S>
__global__ void spread(MANTISSA_ARGUMENT Sliding s) {
  for (int64_t at = first_item(); at < s.count; at += item_stride()) {
    const Spot pixel(at, s.height, s.width);
    store(s.to, at, s.over_readers<S>(pixel, [&](int64_t result, int64_t tap) {
      const int64_t place = pixel.plane * s.rows * s.columns + result;
      if (!s.choices.data) return load<S>(s.from, place) / static_cast<S>(s.window.taps());
      return load<int64_t>(s.choices, place) == tap ? load<S>(s.from, place) : S{0};
    }));
  }
}

Sliding sliding(const Call& call, const Array& images, const Array& results) {
  return {call.window, images.shape()[-2], images.shape()[-1], results.shape()[-2], results.shape()[-1]};
}

void launch_sliding(Context& gpu, void (*kernel)(Sliding), Sliding s, const Array& from, const Array& to,
                    int64_t outputs_each = 1) {
  s.count = to.numel() / outputs_each;
  s.from = flat(&from);
  s.to = flat(&to);
  launch_threads(gpu, kernel, s.count, s);
}

}  // namespace

void run_pool(Context& gpu, const Call& call) {
  const auto op = static_cast<PoolOp>(call.op);
  const Array& from = *call.in[0];
  const Array& to = *call.out[0];
  Sliding s = op == PoolOp::spread ? sliding(call, to, from) : sliding(call, from, to);
  s.chooses = op == PoolOp::choose;
  s.choices = flat(s.chooses ? call.out[1] : call.in[1]);
  with_float_type(call.compute, [&](auto type) {
    using S = decltype(type);
    launch_sliding(gpu, op == PoolOp::spread ? spread<S> : take<S>, s, from, to);
  });
}

// With a batch of products, one for each group: y = w unfold(x), dx = fold(w' g), and dw = g unfold(x)'.
void run_convolve(Context& gpu, const Call& call) {
  constexpr int64_t most_unfolded = int64_t{1} << 27;  // elements at a time
  const auto op = static_cast<ConvolveOp>(call.op);
  const auto how = static_cast<ProductOp>(call.variant);
  const Array& all_x = call.operand(ConvolveOp::x);
  const Array& all_y = call.operand(ConvolveOp::y);
  const Shape& filters = call.operand(ConvolveOp::w).shape();
  const int64_t groups = all_x.shape()[1] / filters[1];
  const int64_t depth = product(filters, 1, 4);
  const Array w = call.operand(ConvolveOp::w).reshaped({groups, filters[0] / groups, depth});
  const int64_t pixels = product(all_y.shape(), 2, 4);
  const int64_t together = std::max<int64_t>(most_unfolded / (groups * depth * pixels), 1);
  const bool wide = call.compute == DType::f64;

  Array dw;
  for (int64_t first = 0; first < all_x.shape()[0]; first += together) {
    const int64_t images = std::min(together, all_x.shape()[0] - first);
    const Array x = all_x.sliced(0, first, images);
    const Array y = all_y.sliced(0, first, images).transposed(0, 1);
    Sliding s = sliding(call, x, y);
    s.images = images;
    s.channels = x.shape()[1];
    auto g = [&] { return y.reshaped({groups, w.shape()[1], images * pixels}); };
    auto windows = [&] {
      Array result({groups, depth, images * pixels}, x.dtype(), x.device());
      launch_sliding(gpu, wide ? unfold<double> : unfold<float>, s, x, result, s.window.taps());
      return result;
    };

    if (op == ConvolveOp::y) {
      const Array sums = multiply(w, windows(), nullptr, call.compute, how).reshaped(y.shape());
      const Array bias = call.in[3] ? call.in[3]->reshaped({filters[0], 1, 1, 1}) : Array();
      map_into(y, call.in[3] ? MapOp::add : MapOp::copy, 0, call.compute, {.arrays = {&sums, if_defined(bias)}});
    } else if (op == ConvolveOp::x) {
      launch_sliding(gpu, wide ? fold<double> : fold<float>, s,
                     multiply(w.transposed(1, 2), g(), nullptr, call.compute, how), x);
    } else {
      const Array part = multiply(g(), windows().transposed(1, 2), nullptr, call.compute, how);
      if (dw.defined()) map_into(part, MapOp::add, 0, call.compute, {.arrays = {&dw, &part}});
      dw = part;
    }
  }
  if (op == ConvolveOp::w) copy_into(w, dw);
}

}  // namespace mantissa::detail::cuda
