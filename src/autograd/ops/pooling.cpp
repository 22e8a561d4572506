// Max and average pooling. With its choices made, pooling is linear, so its gradients are ops of the same kind.
#include "../../tensor/kernels.h"
#include "../policy/op_scope.h"
#include "creation.h"
#include "ops.h"
#include "windows.h"

namespace mantissa {

using namespace detail;
using std::int64_t;

namespace {

Array as_batch(const Array& x) { return x.rank() == 4 ? x : x.reshaped(with_axis(x.shape(), 0, 1)); }

struct Pooling {
  const char* name;
  Window window;

  /// `spread` is the transpose of the other two: each is the other's backward.
  Tensor operator()(PoolOp op, const Tensor& x, const Tensor& choices, const Shape& shape, DType dtype) const {
    Tensor y = wrap(Array(shape, dtype, x.device()));
    const Array in = as_batch(contiguous(array_of(x)));
    const Array out = as_batch(array_of(y));
    if (out.numel() > 0) {
      launch({.name = name,
              .kind = kind::Pool{op, window},
              .compute = compute_type(in.dtype()),
              .out = {&out, op == PoolOp::choose ? &array_of(choices) : nullptr},
              .in = {&in, op == PoolOp::choose ? nullptr : array_if(choices)}});
    }
    if (Entry* entry = put_on_tape(y, name, {&x})) {
      entry->save(choices);
      entry->backward = [self = *this, reverse = op == PoolOp::spread ? PoolOp::take : PoolOp::spread](Backward& b) {
        b.give(0, self(reverse, b.grad(), b.saved(0), b.shape(0), b.dtype(0)));
      };
    }
    return y;
  }
};

/// The pixels of `places` dilated windows along an axis, one window after another, with `outside` for the padding.
Tensor side_by_side(const Tensor& x, int64_t axis, const Slide& slide, int64_t places, double outside) {
  const int64_t size = x.size(axis);
  std::vector<double> pixels;
  for (int64_t i = 0; i < places * slide.size; ++i) {
    const int64_t pixel = slide.pixel(i / slide.size, i % slide.size);
    pixels.push_back(static_cast<double>(pixel >= 0 && pixel < size ? pixel : size));
  }
  const Tensor padded = pad(x, {0, axis == -1 ? 1 : 0, 0, axis == -2 ? 1 : 0}, outside);
  return index_select(padded, axis, tensor(pixels, {std::ssize(pixels)}, DType::i64, x.device()));
}

/// The kernel divides by the whole window. This corrects the last mean along an axis, whose window may be partly void.
Tensor without_void(const Tensor& means, int64_t axis, const Slide& slide, int64_t pixels) {
  std::vector<double> factors(means.size(axis), 1);
  int inside = slide.size;
  while (slide.pixel(std::ssize(factors) - 1, inside - 1) >= pixels + slide.padding) --inside;
  if (inside == slide.size) return means;
  factors.back() = static_cast<double>(slide.size) / inside;
  const Shape shape = axis == -1 ? Shape{means.size(axis)} : Shape{means.size(axis), 1};
  return means * tensor(factors, shape, means.dtype(), means.device());
}

Tensor pool(const OpInfo& op, PoolOp how, Tensor x, Size2d size, const PoolOptions& options) {
  require_images(op.name, array_of(x, op.name));
  const Window window = make_window(op.name, size, options.stride.value_or(size), options.padding, options.dilation);
  checked(op.name, "window's area", window.taps(), 1);
  for (const Slide& slide : {window.down, window.across}) {
    if (slide.padding > slide.size / 2)
      fail(op.name, "the padding ", slide.padding, " is more than half of the window ", slide.size);
  }
  const Shape pixels = x.shape(), shape = slid(op.name, array_of(x), window, options.ceil_mode);
  const OpScope scope(op, {&x}, Inputs::real);
  const bool chooses = how == PoolOp::choose, is_dilated = window.down.dilation > 1 || window.across.dilation > 1;
  if (is_dilated) {  // the kernels take only dense windows
    if (chooses && !finfo(x.dtype()).has_inf) x = cast(x, DType::f32);
    x = side_by_side(x, -2, window.down, shape[-2], chooses ? -INFINITY : 0);
    x = side_by_side(x, -1, window.across, shape[-1], chooses ? -INFINITY : 0);
  }
  const Shape by_pixel{shape.size() == 4 ? shape[0] : 1, shape[-2], shape[-1], shape[-3]};
  const DType position = window.taps() <= 256 ? DType::u8 : DType::i32;
  const Tensor choices = chooses ? wrap(Array(by_pixel, position, x.device())) : Tensor();
  const Pooling pooling{op.name, is_dilated ? make_window(op.name, size, size, 0, 1) : window};
  if (chooses || !options.ceil_mode) return pooling(how, x, choices, shape, scope.dtype());
  const Tensor means = pooling(how, x, choices, shape, compute_type(scope.dtype()));
  return scope.finish(without_void(without_void(means, -2, window.down, pixels[-2]), -1, window.across, pixels[-1]));
}

}  // namespace

Tensor max_pool2d(Tensor x, Size2d window, const PoolOptions& options) {
  return pool(op::max_pool2d, PoolOp::choose, std::move(x), window, options);
}

Tensor avg_pool2d(Tensor x, Size2d window, const PoolOptions& options) {
  return pool(op::avg_pool2d, PoolOp::take, std::move(x), window, options);
}

}  // namespace mantissa
