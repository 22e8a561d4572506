// What convolution and pooling check about their images and their windows. `op` names the caller in errors.
#pragma once

#include "../../tensor/kinds/window.h"
#include "../tensor_state.h"
#include "model_ops.h"

namespace mantissa::detail {

/// `value`, which must be from `least` to 2^24.
int checked(const char* op, const char* name, std::int64_t value, int least);

Window make_window(const char* op, Size2d size, Size2d stride, Size2d padding, Size2d dilation);

void require_images(const char* op, const Array& x);

/// The shape of `x`, with the places of the window instead of the pixels. For `ceil_mode`, see `PoolOptions`.
Shape slid(const char* op, const Array& x, const Window& window, bool ceil_mode = false);

}  // namespace mantissa::detail
