// Workloads that are no training steps. research.py has their twins.
#pragma once

#include <mantissa.h>

#include <map>

namespace research {

struct Setting {
  std::string mode;
  std::map<std::string, std::int64_t> sizes;
  mantissa::Device device;
  bool compiled;
};

/// One greedy token of a model with SmolLM2-135M's sizes, after a `context` that is in its cache.
std::function<void()> decode(const Setting& setting);
/// A Gaussian process's negative log-likelihood on `n` points, and its gradient by the kernel's three parameters.
std::function<void()> gaussian_process(const Setting& setting);
/// A transposed convolution that doubles images, and its three gradients.
std::function<void()> transposed_convolution(const Setting& setting);

}  // namespace research
