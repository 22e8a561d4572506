#pragma once

#include "../autograd/tensor.h"

namespace mantissa::optim {

/// Scales the gradients down together, if need be, so that their L2 norm is `max_norm`, and returns the norm that they
/// had, in f64. A limit of 0 or less is off. Gradients that are not finite are left as they are.
Tensor clip_grad_norm(const std::vector<Tensor>& parameters, double max_norm);

/// Holds every gradient value within `limit` of zero. A limit of 0 or less is off. inf and NaN stay as they are.
void clip_grad_value(const std::vector<Tensor>& parameters, double limit);

}  // namespace mantissa::optim
