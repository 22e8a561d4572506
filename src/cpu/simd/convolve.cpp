// Convolution as matrix products. "Unfolding" lays each window out as a row [taps, channels], so that
//   y = unfold(x) w',   dx = fold(g w),   dw = g' unfold(x).
// Channels-last, a window is a few dense runs, so unfolding is all the packing that the product needs. The windows of a
// whole batch would be many times its size, and are made for a few pixels at a time, in the cache.
#include "convolve.h"

#include "gemm.h"
#include "gemm_tile.h"
#include "pixels.h"

namespace mantissa::detail::cpu::MANTISSA_SIMD {
namespace {

template <class S>
class Convolution {
 public:
  Convolution(const kind::Convolve& conv, const Call& call) : conv_(conv), call_(call) {}

  void run() const {
    if (conv_.target == ConvolveOp::w) return filter_gradient();
    // Each slice's weights are packed once, for all the products of the batch.
    const int64_t each = packed_bytes(by_weights(slice(0), {}));
    const Scratch packed(slices_ * each);
    parallel_for(slices_, filters_ * taps_ * slice_channels_, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) pack_weights(slice(i), packed.as<char>() + i * each);
    });
    const bool is_forward = conv_.target == ConvolveOp::y;
    const int64_t together = is_forward ? 1 : bands_;  // the windows of one image's bands overlap
    const int64_t tasks = strips_ / together;
    parallel_for(slices_ * tasks, together * strip_work_, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const Slice part = slice(task / tasks);
        Product product = by_weights(part, {});
        product.packed_b = {packed.as<char>() + task / tasks * each, product.n};
        const Strip first = strip(task % tasks * together);
        is_forward ? forward(first, part, product) : image_gradient(first, part, product);
      }
    });
  }

 private:
  using V = Vec<S>;

  /// Some rows of one image's result, or all rows of several. They are `count` pixels of y, from `pixel` on.
  struct Strip {
    int64_t image, images, row, rows, pixel, count;
  };
  Strip strip(int64_t index) const {
    const int64_t image = index / bands_ * strip_images_, images = smaller(strip_images_, y_.images - image);
    const int64_t row = index % bands_ * strip_rows_, rows = smaller(strip_rows_, y_.height - row);
    return {image, images, row, rows, (image * y_.height + row) * y_.width, images * rows * y_.width};
  }

  /// Some channels of one group. The gradients of different channels have nothing in common, so each slice is a task.
  struct Slice {
    int64_t channel, channels, filter;  // the first of x, how many, and the group's first of y
  };
  Slice slice(int64_t index) const {
    const int64_t group = index / slices_in_group_, first = index % slices_in_group_ * slice_channels_;
    return {group * channels_ + first, smaller(slice_channels_, channels_ - first), group * filters_};
  }

  /// One filter's weights for a slice, as [taps, channels].
  Matrix filter_of(const Slice& part, int64_t filter) const {
    return Matrix{w_.data(), w_.dtype(), 1, taps_}.from(0,
                                                        (part.filter + filter) * channels_ + part.channel % channels_);
  }

  /// The product with a slice's weights [filters, depth], still without its rows.
  Product by_weights(const Slice& part, const Matrix& weights) const {
    const int64_t depth = taps_ * part.channels;
    const Matrix a{nullptr, words_};
    if (conv_.target == ConvolveOp::x)
      return {.n = depth, .k = filters_, .a = a, .b = weights, .out = {}, .tf32 = tf32_};
    return {.n = filters_, .k = depth, .a = a, .b = weights.transposed(), .out = {}, .tf32 = tf32_};
  }

  void pack_weights(const Slice& part, char* room) const {
    const int64_t depth = taps_ * part.channels;
    const Scratch reordered(filters_ * depth * size_of(words_));
    const Matrix weights{reordered.as<char>(), words_, depth};
    parallel_for(filters_, 2 * depth, [&](int64_t begin, int64_t end) {
      for (int64_t f = begin; f < end; ++f)
        copy_matrix<S>({weights.from(f, 0).data, words_, part.channels}, filter_of(part, f), taps_, part.channels);
    });
    pack(by_weights(part, weights), room);
  }

  /// Calls `visit(i, corner)` for `count` of a strip's windows from `first` on, where the corner is a window's first
  /// pixel in padded images of `rows` rows.
  template <class Visit>
  MANTISSA_SHARED void for_each_window(const Strip& s, int64_t first, int64_t count, int64_t rows,
                                       const Visit& visit) const {
    int64_t line = first / y_.width, column = first % y_.width;
    for (int64_t i = 0; i < count; ++line, column = 0) {
      const int64_t start = (line / s.rows * rows + line % s.rows * down_.stride) * line_;
      for (; column < y_.width && i < count; ++column, ++i) visit(i, start + column * across_.stride);
    }
  }

  /// Calls `visit(tap, distance from the corner)` for the runs of `taps_in_run_` pixels that make up a window.
  template <class Visit>
  MANTISSA_SHARED void for_each_run(const Visit& visit) const {
    for (int64_t i = 0, rows = down_.size, columns = across_.size, step = taps_in_run_; i < rows; ++i) {
      for (int64_t j = 0; j < columns; j += step)
        visit(i * columns + j, i * down_.dilation * line_ + j * across_.dilation);
    }
  }

  /// Calls `use(first, count, windows)` for the unfolded windows of a strip, a chunk at a time.
  template <class Use>
  void unfold(const Strip& s, const Slice& part, const Use& use) const {
    const int64_t size = size_of(words_), pixel_bytes = part.channels * size;
    const int64_t top = down_.pixel(s.row, 0), rows = down_.span(s.rows), border = across_.padding;
    const Scratch band(s.images * rows * line_ * pixel_bytes + vector_bytes);
    for (int64_t i = 0; i < s.images * rows; ++i) {
      char* to = band.as<char>() + i * line_ * pixel_bytes;
      const int64_t row = top + i % rows;
      const bool is_inside = row >= 0 && row < x_.height;
      std::memset(to, 0, (is_inside ? border : line_) * pixel_bytes);
      if (!is_inside) continue;
      x_.load(((s.image + i / rows) * x_.height + row) * x_.width, x_.width, part.channel, part.channels,
              {to + border * pixel_bytes, words_, part.channels});
      std::memset(to + (border + x_.width) * pixel_bytes, 0, border * pixel_bytes);
    }

    const int64_t pitch = (ceil_div<int64_t>(taps_ * pixel_bytes, 64) | 1) * 64, run = taps_in_run_ * pixel_bytes;
    const Scratch windows(chunk_ * pitch + vector_bytes);
    for (int64_t first = 0; first < s.count; first += chunk_) {
      const int64_t count = smaller(chunk_, s.count - first);
      for_each_window(s, first, count, rows, [&](int64_t i, int64_t corner) {
        char* window = windows.as<char>() + i * pitch;
        const char* pixels = band.as<char>() + corner * pixel_bytes;
        for_each_run([=](int64_t tap, int64_t distance) {  // what a run writes too far, the next one overwrites
          for (int64_t at = 0; at < run; at += vector_bytes) {
            store_unaligned(window + tap * pixel_bytes + at,
                            load_unaligned<Native<char>>(pixels + distance * pixel_bytes + at));
          }
        });
      });
      use(s.pixel + first, count, Matrix{windows.as<char>(), words_, pitch / size});
    }
  }

  /// The gradient of a group's results as [pixels, filters], in place or in `buffer`.
  Matrix gradients(int64_t pixel, int64_t count, const Slice& part, const Scratch& buffer) const {
    if (y_.lies_by_pixel && (y_.dtype() == words_ || words_ != DType::bf16)) return y_.from(pixel, part.filter);
    const Matrix copy{buffer.as<char>(), words_, filters_};
    y_.load(pixel, count, part.filter, filters_, copy);
    return copy;
  }

  void forward(const Strip& s, const Slice& part, Product product) const {
    const Scratch staged(y_.lies_by_pixel ? 0 : chunk_ * filters_ * sizeof(S));
    if (const Array* bias = call_.in[conv_.bias])
      product.bias = Matrix{bias->data(), bias->dtype()}.from(0, part.filter);
    product.call = &call_;
    unfold(s, part, [&](int64_t pixel, int64_t count, const Matrix& windows) {
      product.m = count;
      product.a = windows;
      product.out = y_.lies_by_pixel ? y_.from(pixel, part.filter) : Matrix{staged.as<S>(), dtype_of<S>, filters_};
      multiply(product);
      if (!y_.lies_by_pixel) y_.store(pixel, count, part.filter, filters_, product.out);
    });
  }

  /// Adds each window's gradient to padded images, for all rows of the images of `s`.
  void image_gradient(Strip s, const Slice& part, Product product) const {
    s.rows = y_.height;
    s.count = s.images * y_.area();
    const int64_t rows = x_.height + 2 * int64_t{down_.padding}, channels = part.channels;
    const int64_t pitch = round_up(product.n, lanes<S>) | lanes<S>, run = taps_in_run_ * channels;
    const Scratch images((s.images * rows * line_ * channels + lanes<S>)*sizeof(S));
    const Scratch windows((chunk_ * pitch + lanes<S>)*sizeof(S)), buffer(chunk_ * filters_ * size_of(words_));
    std::memset(images.as<S>(), 0, (s.images * rows * line_ * channels + lanes<S>)*sizeof(S));
    product.out = {windows.as<S>(), dtype_of<S>, pitch};
    product.padded = true;
    const int64_t whole = run / lanes<S> * lanes<S>;
    const auto in_tail = V::iota() < static_cast<double>(run - whole);

    for (int64_t first = 0; first < s.count; first += chunk_) {
      product.m = smaller(chunk_, s.count - first);
      product.a = gradients(s.pixel + first, product.m, part, buffer);
      multiply(product);
      for_each_window(s, first, product.m, rows, [&](int64_t i, int64_t corner) {
        const S* window = windows.as<S>() + i * pitch;
        S* pixels = images.as<S>() + corner * channels;
        for_each_run([=](int64_t tap, int64_t distance) {
          const S* from = window + tap * channels;
          S* to = pixels + distance * channels;
          for (int64_t at = 0; at < whole; at += lanes<S>) (V::load(to + at) + V::load(from + at)).store(to + at);
          if (whole < run) (V::load(to + whole) + where(in_tail, V::load(from + whole), 0.0)).store(to + whole);
        });
      });
    }
    const Matrix sums{images.as<S>(), dtype_of<S>, channels};
    for (int64_t i = 0; i < s.images * x_.height; ++i) {
      const int64_t row = i / x_.height * rows + i % x_.height + down_.padding;
      x_.store((s.image * x_.height + i) * x_.width, x_.width, part.channel, channels,
               sums.from(row * line_ + across_.padding, 0));
    }
  }

  /// The sum over the strips is cut into parts by the sizes alone, never by the threads.
  void filter_gradient() const {
    const int64_t pitch = round_up(taps_ * slice_channels_, lanes<S>), each = filters_ * pitch;
    int64_t parts = 1;
    while (parts * slices_ < 32 && 2 * parts <= strips_ && 2 * parts * slices_ * each <= 1 << 20) parts *= 2;
    const Scratch all(parts > 1 ? slices_ * parts * each * sizeof(S) : 0);
    auto store_filter = [&](const Slice& part, int64_t filter, const S* sums) {
      copy_matrix<S>(filter_of(part, filter), {sums, dtype_of<S>, part.channels}, taps_, part.channels);
    };

    parallel_for(slices_ * parts, strips_ / parts * strip_work_, [&](int64_t begin, int64_t end) {
      const Scratch buffer(chunk_ * filters_ * size_of(words_)), own(parts > 1 ? 0 : each * sizeof(S));
      for (int64_t task = begin; task < end; ++task) {
        const Slice part = slice(task / parts);
        S* sums = parts > 1 ? all.as<S>() + task * each : own.as<S>();
        bool accumulates = false;
        for (int64_t index = task % parts * strips_ / parts; index < (task % parts + 1) * strips_ / parts; ++index) {
          unfold(strip(index), part, [&](int64_t pixel, int64_t count, const Matrix& windows) {
            multiply({filters_,
                      taps_ * part.channels,
                      count,
                      gradients(pixel, count, part, buffer).transposed(),
                      windows,
                      {sums, dtype_of<S>, pitch},
                      true,
                      accumulates,
                      tf32_});
            accumulates = true;
          });
        }
        for (int64_t f = 0; parts == 1 && f < filters_; ++f) store_filter(part, f, sums + f * pitch);
      }
    });
    parallel_for(parts > 1 ? slices_ * filters_ : 0, (parts + 4) * pitch, [&](int64_t begin, int64_t end) {
      for (int64_t at = begin; at < end; ++at) {
        const Slice part = slice(at / filters_);
        S* total = all.as<S>() + at / filters_ * parts * each + at % filters_ * pitch;
        for (int64_t other = 1; other < parts; ++other) {
          for (int64_t i = 0; i < taps_ * part.channels; i += lanes<S>)
            (V::load(total + i) + V::load(total + other * each + i)).store(total + i);
        }
        store_filter(part, at % filters_, total);
      }
    });
  }

  /// How many of `most` things with `pixels` each make a strip, if all strips are about equal.
  int64_t per_strip(int64_t pixels, int64_t most) const {
    constexpr int64_t pixels_in_strip = 512;
    return pixels >= pixels_in_strip ? 1 : ceil_div(most, ceil_div(most, pixels_in_strip / pixels));
  }

  /// The windows of one product should fit the L2 cache, but be enough to repay a pass over the weights or their sums.
  int64_t windows_in_chunk() const {
    const int64_t depth = taps_ * slice_channels_, count = strip_images_ * strip_rows_ * y_.width;
    const int64_t fitting = (32 << 10) / depth,
                  least = conv_.target == ConvolveOp::w || depth * filters_ > 48 << 10 ? 256 : 48;
    const int64_t tile = words_ == DType::bf16 && tile_unit() ? TileUnit::side : tile_rows;
    return round_up(ceil_div(count, ceil_div(count, fitting < least ? least : fitting)), tile);
  }

  const kind::Convolve& conv_;
  const Call& call_;
  Slide down_ = conv_.window.down, across_ = conv_.window.across;
  bool tf32_ = conv_.products == ProductOp::tf32;
  const Array& w_ = conv_.operand(conv_.w, call_.out, call_.in);
  Pixels<S> x_{&conv_.operand(conv_.x, call_.out, call_.in)}, y_{&conv_.operand(conv_.y, call_.out, call_.in)};
  DType words_ = word_dtype(conv_.target == ConvolveOp::w ? x_.dtype() : w_.dtype());
  int64_t groups_ = x_.channels / w_.shape()[1];
  int64_t channels_ = w_.shape()[1], filters_ = w_.shape()[0] / groups_;  // of one group
  int64_t taps_ = conv_.window.taps(), taps_in_run_ = across_.dilation == 1 ? across_.size : 1;
  int64_t line_ = x_.width + 2 * int64_t{across_.padding};  // the pixels in a padded row

  int64_t slice_channels_ = conv_.target == ConvolveOp::y
                                ? channels_
                                : smaller(channels_, round_up<int64_t>(ceil_div<int64_t>(512, taps_), 32));
  int64_t slices_in_group_ = ceil_div(channels_, slice_channels_), slices_ = groups_ * slices_in_group_;
  int64_t strip_rows_ = per_strip(y_.width, y_.height);
  int64_t strip_images_ = strip_rows_ < y_.height ? 1 : per_strip(y_.area(), y_.images);
  int64_t bands_ = ceil_div(y_.height, strip_rows_);  // the strips of one image
  int64_t strips_ = bands_ * ceil_div(y_.images, strip_images_);
  int64_t chunk_ = windows_in_chunk();
  int64_t strip_work_ = strip_images_ * strip_rows_ * y_.width * (taps_ * slice_channels_ + 16) * (filters_ + 16) / 16;
};

}  // namespace

void run(const kind::Convolve& op, const Call& call) {
  const Array &x = op.operand(op.x, call.out, call.in), &w = op.operand(op.w, call.out, call.in);
  if (!op.works_channels_last(x, w.shape())) return convolve_planes(op, call);
  if (op.is_depthwise(x, w.shape())) return convolve_depthwise(op, call);
  with_float_type(call.compute, [&]<class S>(S) { Convolution<S>(op, call).run(); });
}

}  // namespace mantissa::detail::cpu::MANTISSA_SIMD
