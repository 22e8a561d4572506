#include "windows.h"

namespace mantissa::detail {

using std::int64_t;

int checked(const char* op, const char* name, int64_t value, int least) {
  if (value < least || value > 1 << 24) fail(op, "the ", name, " must be from ", least, " to 2^24, but is ", value);
  return static_cast<int>(value);
}

Window make_window(const char* op, Size2d size, Size2d stride, Size2d padding, Size2d dilation) {
  auto slide = [&](int64_t Size2d::*axis) {
    return Slide{checked(op, "window", size.*axis, 1), checked(op, "stride", stride.*axis, 1),
                 checked(op, "padding", padding.*axis, 0), checked(op, "dilation", dilation.*axis, 1)};
  };
  return {slide(&Size2d::height), slide(&Size2d::width)};
}

void require_images(const char* op, const Array& x) {
  if (x.rank() != 3 && x.rank() != 4) fail(op, "needs images [N, C, H, W] or [C, H, W], but got ", x);
  if (!is_floating(x.dtype())) fail(op, "needs floating images, but got ", x, ": convert them with to()");
  if (x.shape()[-1] == 0 || x.shape()[-2] == 0) fail(op, "the images ", x, " have no pixels");
}

Shape slid(const char* op, const Array& x, const Window& window, bool ceil_mode) {
  Shape shape = x.shape();
  for (const auto& [axis, slide] : {std::pair(-2, window.down), std::pair(-1, window.across)}) {
    const int64_t room = shape[axis] + 2 * int64_t{slide.padding} - slide.span(1) + (ceil_mode ? slide.stride - 1 : 0);
    if (room < 0) {
      fail(op, "a window that spans ", window.down.span(1), " x ", window.across.span(1), " does not fit ", x,
           " with a padding of ", window.down.padding, " x ", window.across.padding);
    }
    const int64_t last = room / slide.stride;
    shape[axis] = ceil_mode && slide.pixel(last, 0) >= shape[axis] ? last : last + 1;  // none starts past the pixels
  }
  return shape;
}

}  // namespace mantissa::detail
