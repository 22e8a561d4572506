// Initialisers. Each fills a tensor in place, needs no NoGrad, and returns the tensor.
// A weight is [out, in, ...]: its fan-in is in x the rest, and its fan-out is out x the rest.
#pragma once

#include "../autograd/tensor.h"

namespace mantissa::nn::init {

Tensor constant_(const Tensor& tensor, double value);
inline Tensor zeros_(const Tensor& tensor) { return constant_(tensor, 0); }
inline Tensor ones_(const Tensor& tensor) { return constant_(tensor, 1); }
Tensor uniform_(const Tensor& tensor, double low = 0, double high = 1);
Tensor normal_(const Tensor& tensor, double mean = 0, double std = 1);

/// Variance 2 gain^2 / (fan-in + fan-out), after Glorot and Bengio.
Tensor xavier_uniform_(const Tensor& tensor, double gain = 1);
Tensor xavier_normal_(const Tensor& tensor, double gain = 1);

/// Variance 2 / ((1 + negative_slope^2) fan-in), after He and others, for a weight that a rectifier follows.
Tensor kaiming_uniform_(const Tensor& tensor, double negative_slope = 0);
Tensor kaiming_normal_(const Tensor& tensor, double negative_slope = 0);

}  // namespace mantissa::nn::init
