// Pooling. A vector holds one pixel of several planes, so windows of any size and stride take plain vector arithmetic.
#include "stream.h"

namespace mantissa::detail::cpu::MANTISSA_SIMD {
namespace {

/// Up to `lanes` planes of an array, with their pixels interleaved.
template <class S>
class Planes {
 public:
  explicit Planes(const Array* array)
      : stream_(array ? Stream(*array) : Stream()), size_(array ? array->shape()[1] * array->shape()[2] : 0) {}

  Vec<S> operator[](int64_t pixel) const { return Vec<S>::load(pixels_ + pixel * side); }
  void set(int64_t pixel, Vec<S> value) const { value.store(pixels_ + pixel * side); }
  void clear() const { std::memset(pixels_, 0, round_up(size_, side) * side * sizeof(S)); }

  [[gnu::flatten]] void load(int64_t first, int64_t count) const {
    alignas(64) S buffers[side][run];
    const S* from[side];
    for (int64_t start = 0; start < size_; start += run) {
      const int64_t n = smaller(run, size_ - start);
      for (int j = 0; j < side; ++j)
        from[j] = j < count ? stream_.read((first + j) * size_ + start, n, buffers[j]) : from[0];
      for (int64_t i = 0; i < n; i += side) {
        transpose([&](int j) { return from[j] + i; }, [&](int j) { return pixels_ + (start + i + j) * side; });
      }
    }
  }

  [[gnu::flatten]] void store(int64_t first, int64_t count) const {
    alignas(64) S buffers[side][run];
    S* to[side];
    for (int64_t start = 0; start < size_; start += run) {
      const int64_t n = smaller(run, size_ - start);
      for (int j = 0; j < side; ++j)
        to[j] = j < count ? stream_.place((first + j) * size_ + start, n, buffers[j]) : buffers[j];
      for (int64_t i = 0; i < n; i += side) {
        transpose([&](int j) { return pixels_ + (start + i + j) * side; }, [&](int j) { return to[j] + i; });
      }
      for (int j = 0; j < count; ++j) stream_.write((first + j) * size_ + start, n, to[j], buffers[j]);
    }
  }

 private:
  static constexpr int64_t side = lanes<S>;
  static constexpr int64_t run = 128;

  template <class From, class To>
  MANTISSA_SHARED static void transpose(const From& from, const To& to) {
    Eigen::internal::PacketBlock<Packet<S>, side> square;
#pragma GCC unroll 16
    for (int j = 0; j < side; ++j) square.packet[j] = load_unaligned<Packet<S>>(from(j));
    Eigen::internal::ptranspose(square);
#pragma GCC unroll 16
    for (int j = 0; j < side; ++j) store_unaligned(to(j), square.packet[j]);
  }

  Stream stream_;
  int64_t size_;
  Scratch scratch_{round_up(size_, side) * side * sizeof(S)};
  S* pixels_ = scratch_.as<S>();
};

template <class S>
void pool(const Call& call, int64_t first, int64_t end) {
  using V = Vec<S>;
  const auto op = static_cast<PoolOp>(call.op);
  const Array& images = *(op == PoolOp::spread ? call.out[0] : call.in[0]);
  const Array& results = *(op == PoolOp::spread ? call.in[0] : call.out[0]);
  const Array* chosen = op == PoolOp::choose ? call.out[1] : call.in[1];
  const Planes<S> x(&images);
  const Planes<S> y(&results);
  const Planes<S> choices(chosen);
  const Window window = call.window;
  const int64_t height = images.shape()[1];
  const int64_t width = images.shape()[2];
  const int64_t columns = results.shape()[2];
  const V taps = static_cast<double>(window.taps());

  for (; first < end; first += lanes<S>) {
    const int64_t count = smaller(lanes<S>, end - first);
    (op == PoolOp::spread ? y : x).load(first, count);
    if (op == PoolOp::spread) x.clear();
    if (op != PoolOp::choose && chosen) choices.load(first, count);

    for (int64_t row = 0, at = 0; row < results.shape()[1]; ++row) {
      for (int64_t column = 0; column < columns; ++column, ++at) {
        // Calls `visit(pixel, tap)` for the part of the window that is inside the image.
        auto for_each_tap = [&](const auto& visit) {
          const int64_t top = window.down.pixel(row, 0);
          const int64_t left = window.across.pixel(column, 0);
          for (int64_t i = top < 0 ? -top : 0; i < smaller<int64_t>(window.down.size, height - top); ++i) {
            for (int64_t j = left < 0 ? -left : 0; j < smaller<int64_t>(window.across.size, width - left); ++j) {
              visit((top + i) * width + left + j, V::all(static_cast<S>(i * window.across.size + j)));
            }
          }
        };
        V value = 0.0;
        V choice = op != PoolOp::choose && chosen ? choices[at] : -1.0;
        if (op == PoolOp::choose) {
          for_each_tap([&](int64_t pixel, V tap) {
            const V next = x[pixel];
            const V winner = where(choice < 0.0, tap, where(next <= value, choice, where(value == value, tap, choice)));
            value = where(winner == tap, next, value);
            choice = winner;
          });
          choices.set(at, choice);
        } else if (op == PoolOp::take) {
          for_each_tap(
              [&](int64_t pixel, V tap) { value = chosen ? where(choice == tap, x[pixel], value) : value + x[pixel]; });
          if (!chosen) value = value / taps;
        } else {
          value = chosen ? y[at] : y[at] / taps;
          for_each_tap([&](int64_t pixel, V tap) {
            x.set(pixel, x[pixel] + (chosen ? where(choice == tap, value, 0.0) : value));
          });
        }
        y.set(at, value);
      }
    }
    (op == PoolOp::spread ? x : y).store(first, count);
    if (op == PoolOp::choose) choices.store(first, count);
  }
}

}  // namespace

void run_pool(const Call& call) {
  const int64_t planes = call.in[0]->shape()[0];
  if (planes == 0) return;
  with_float_type(call.compute, [&]<class S>(S) {
    const int64_t groups = ceil_div(planes, lanes<S>);
    parallel_for(groups, (call.in[0]->numel() + call.out[0]->numel()) / groups,
                 [&](int64_t begin, int64_t end) { pool<S>(call, begin * lanes<S>, smaller(planes, end * lanes<S>)); });
  });
}

}  // namespace mantissa::detail::cpu::MANTISSA_SIMD
