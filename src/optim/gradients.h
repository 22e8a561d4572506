// Passes over all the gradients of a model.
#pragma once

#include "../autograd/tensor.h"

namespace mantissa::detail {

/// Multiplies the gradients in place by a 0-d f64 `factor`, if it is defined, and returns their L2 norm in f64. The
/// norm is finite only if every value is. With no gradients, it is undefined.
Tensor rescale_gradients(const char* op, const std::vector<Tensor>& parameters, const Tensor& factor = {});

/// Scales gradients whose norm is known down to `max_norm`.
void clip_to_norm(const std::vector<Tensor>& parameters, const Tensor& norm, double max_norm);

/// a && b, where an undefined tensor is true.
Tensor both(const Tensor& a, const Tensor& b);

/// Whether no kernel on the device has found an error that is still to be thrown. Undefined on the CPU, where none can
/// be.
Tensor device_is_healthy(Device device);

/// Converts gradients that are narrower than f32.
void widen_gradients(const std::vector<Tensor>& parameters);

}  // namespace mantissa::detail
