// Convolution. It is linear in each tensor, so its gradients are ops of the same kind, to any order.
#include <algorithm>

#include "../../tensor/kernels.h"
#include "../policy/quantizer.h"
#include "ops.h"
#include "windows.h"

namespace mantissa {

using namespace detail;
using std::int64_t;

namespace {

Tensor bias_gradient(const Tensor& g, DType dtype, bool is_channels_last) {
  if (is_grad_enabled() || !is_channels_last || g.numel() == 0) return flatten(sum_to(g, {g.size(1), 1, 1}, dtype));
  const Array images = contiguous(array_of(g));
  const Array sums({g.size(1)}, dtype, g.device());
  launch({"conv2d", kind::ChannelSums{}, compute_type(promote_types(g.dtype(), dtype)), {&sums}, {&images}});
  return wrap(sums);
}

struct Convolution {
  const char* name;
  Window window;
  ProductOp products;

  /// Makes the one of x, w and y that `op` names from the other two, which come in that order. The derivative for
  /// either of those is the same function again, with the gradient in the place of what was made.
  Tensor operator()(ConvolveOp op, const Shape& shape, DType dtype, std::array<Tensor, 2> given,
                    const Tensor& bias) const {
    const DType common = promote_types(given[0].dtype(), given[1].dtype());
    for (Tensor& operand : given) operand = cast(operand, common);
    const bool adds_bias_later = bias.defined() && op != ConvolveOp::y;  // which only the kernel for y takes
    Array out(shape, adds_bias_later ? compute_type(dtype) : dtype, given[0].device());
    const Array first = contiguous(array_of(given[0]));
    const Array second = contiguous(array_of(given[1]));
    const Array shift = bias.defined() ? contiguous(array_of(bias)) : Array();
    const kind::Convolve convolve{op, common == DType::f32 ? products : ProductOp::exact, window};
    if (first.numel() == 0 || second.numel() == 0) {
      fill(out, 0);
    } else {
      launch({.name = "conv2d",
              .kind = convolve,
              .compute = compute_type(common),
              .out = {&out},
              .in = {op == ConvolveOp::x ? nullptr : &first,
                     op == ConvolveOp::x   ? &first
                     : op == ConvolveOp::y ? &second
                                           : nullptr,
                     op == ConvolveOp::y ? nullptr : &second, adds_bias_later ? nullptr : if_defined(shift)}});
    }
    if (adds_bias_later) {
      const Array sums = std::exchange(out, Array(shape, dtype, out.device()));
      const Array by_channel = shift.reshaped({shift.numel(), 1, 1});
      map_into(out, MapOp::add, 0, sums.dtype(), {.arrays = {&sums, &by_channel}});
    }

    Tensor result = wrap(out);
    const Tensor* inputs[] = {&given[0], &given[1], &bias};
    if (Entry* entry = put_on_tape(result, name, std::span(inputs, bias.defined() ? 3 : 2))) {
      entry->save(entry->wants(1) ? given[0] : Tensor());
      entry->save(entry->wants(0) ? given[1] : Tensor());
      const bool is_channels_last =
          bias.defined() && !adds_bias_later && convolve.works_channels_last(first, second.shape());
      entry->backward = [self = Convolution{"conv2d_backward", window, products}, op, has_bias = bias.defined(),
                         is_channels_last](Backward& b) {
        auto role = [&](int input) { return static_cast<ConvolveOp>(input + (input >= static_cast<int>(op) ? 1 : 0)); };
        for (const int input : {0, 1}) {
          if (!b.needs(input)) continue;
          const Tensor other = b.saved(1 - input);
          const auto operands = role(1 - input) < op ? std::array{other, b.grad()} : std::array{b.grad(), other};
          b.give(input, self(role(input), b.shape(input), b.dtype(input), operands, {}));
        }
        if (has_bias && b.needs(2)) b.give(2, bias_gradient(b.grad(), b.dtype(2), is_channels_last));
      };
    }
    return result;
  }
};

void require_bias(const char* name, const Array& w, const Tensor& bias, int64_t channels) {
  if (bias.defined() && bias.shape() != Shape{channels})
    fail(name, "the weight ", w, " takes a bias of [", channels, "], but got ", array_of(bias));
}

/// Checks the channels of an input whose last `axes` are those of its pixels.
void require_channels(const char* name, const Array& in, const Array& w, const Tensor& bias, int64_t groups, int axes) {
  checked(name, "number of groups", groups, 1);
  if (w.shape()[0] % groups != 0)
    fail(name, "the ", w.shape()[0], " filters of ", w, " do not divide into ", groups, " groups");
  if (in.shape()[-1 - axes] != w.shape()[1] * groups) {
    fail(name, "the weight ", w, groups > 1 ? text(" in ", groups, " groups") : "", " takes inputs with ",
         w.shape()[1] * groups, " channels, but got ", in);
  }
  require_bias(name, w, bias, w.shape()[0]);
}

/// Makes images of `shape`: y from x, or for a transposed convolution x from y.
Tensor convolve(const OpInfo& op, ConvolveOp target, const Window& window, const Shape& shape, Tensor images,
                Tensor weight, Tensor bias) {
  checked_numel(op.name, shape);
  if (shape.size() == 3)
    return squeeze(convolve(op, target, window, with_axis(shape, 0, 1), unsqueeze(images, 0), weight, bias), 0);
  const OpScope scope(op, {&images, &weight, bias.defined() ? &bias : nullptr}, Inputs::same);
  std::array operands{simulated(scope, images, 1), simulated(scope, weight, target == ConvolveOp::y ? 1 : 0)};
  if (target == ConvolveOp::x) std::swap(operands[0], operands[1]);
  return simulating_gradient(
      scope, Convolution{op.name, window, scope.products()}(target, shape, scope.dtype(), operands, bias), 1);
}

}  // namespace

Tensor conv2d(Tensor x, Tensor weight, Tensor bias, const Conv2dOptions& options) {
  const char* name = op::conv2d.name;
  const Array& in = array_of(x, name);
  const Array& w = array_of(weight, name);
  require_images(name, in);
  if (w.rank() != 4 || w.shape()[1] == 0)
    fail(name, "the weight must be [out, in / groups, height, width], but is ", w);
  require_channels(name, in, w, bias, options.groups, 2);
  const Window window =
      make_window(name, {w.shape()[2], w.shape()[3]}, options.stride, options.padding, options.dilation);
  const Shape shape = with_size(slid(name, in, window), in.rank() - 3, w.shape()[0]);
  return convolve(op::conv2d, ConvolveOp::y, window, shape, std::move(x), std::move(weight), std::move(bias));
}

// A sequence is an image of one row.
Tensor conv1d(const Tensor& x, const Tensor& weight, Tensor bias, const Conv1dOptions& options) {
  const char* name = op::conv1d.name;
  const Array& in = array_of(x, name);
  const Array& w = array_of(weight, name);
  if ((in.rank() != 2 && in.rank() != 3) || !is_floating(in.dtype()) || in.shape().back() == 0)
    fail(name, "needs floating sequences [N, C, L] or [C, L] that are not empty, but got ", in);
  if (w.rank() != 3 || w.shape()[1] == 0) fail(name, "the weight must be [out, in / groups, length], but is ", w);
  require_channels(name, in, w, bias, options.groups, 1);
  const Window window =
      make_window(name, {1, w.shape()[2]}, {1, options.stride}, {0, options.padding}, {1, options.dilation});
  if (window.across.span(1) > in.shape().back() + 2 * options.padding)
    fail(name, "a window that spans ", window.across.span(1), " does not fit ", in, " with a padding of ",
         options.padding);
  const Tensor rows = unsqueeze(x, -2);
  const Shape shape = with_size(slid(name, array_of(rows), window), in.rank() - 2, w.shape()[0]);
  return squeeze(convolve(op::conv1d, ConvolveOp::y, window, shape, rows, unsqueeze(weight, -2), std::move(bias)), -2);
}

// This is the gradient of a convolution's input, with x in the place of its result's gradient.
Tensor conv_transpose2d(Tensor x, Tensor weight, Tensor bias, const ConvTranspose2dOptions& options) {
  const char* name = op::conv_transpose2d.name;
  const Array in = array_of(x, name);
  const Array& w = array_of(weight, name);
  require_images(name, in);
  if (w.rank() != 4 || w.shape()[0] == 0)
    fail(name, "the weight must be [in, out / groups, height, width], but is ", w);
  if (in.shape()[-3] != w.shape()[0])
    fail(name, "the weight ", w, " takes images with ", w.shape()[0], " channels, but got ", in);
  const int64_t groups = checked(name, "number of groups", options.groups, 1);
  if (w.shape()[0] % groups != 0)
    fail(name, "the ", w.shape()[0], " channels of ", in, " do not divide into ", groups, " groups");
  require_bias(name, w, bias, w.shape()[1] * groups);
  const Window window =
      make_window(name, {w.shape()[2], w.shape()[3]}, options.stride, options.padding, options.dilation);

  auto length = [&](const Slide& slide, int64_t places, int64_t extra) {
    if (extra < 0 || extra >= std::max(slide.stride, slide.dilation)) {
      fail(name, "the output padding must be from 0 to less than the stride ", slide.stride, " or the dilation ",
           slide.dilation, ", but is ", extra);
    }
    const int64_t pixels = slide.span(places) - 2 * int64_t{slide.padding} + extra;
    if (pixels < 1) fail(name, "the padding ", slide.padding, " leaves nothing of the result for ", in, " and ", w);
    return pixels;
  };
  const auto [below, right] = options.output_padding;
  Shape shape = with_size(in.shape(), in.rank() - 3, w.shape()[1] * groups);
  shape[-2] = length(window.down, shape[-2], below);
  shape[-1] = length(window.across, shape[-1], right);
  if (below >= window.down.stride || right >= window.across.stride)  // then the result has room for more windows
    x = pad(x, {0, right / window.across.stride, 0, below / window.down.stride});
  return convolve(op::conv_transpose2d, ConvolveOp::x, window, shape, std::move(x), std::move(weight), std::move(bias));
}

}  // namespace mantissa
