#include "layers.h"

#include <cmath>

#include "../autograd/ops/common.h"
#include "../autograd/ops/creation.h"
#include "../tensor/message.h"
#include "init.h"
#include "module_state.h"

namespace mantissa::nn {

using namespace detail;

namespace {

/// A weight of `shape`, and a bias for so many outputs, as the linear layers start them.
std::pair<Tensor, Tensor> initial_values(const char* name, const Shape& shape, bool has_bias, std::int64_t outputs) {
  const Tensor weight = new_parameter(name, shape);
  const auto fan_in = static_cast<double>(product(shape, 1, shape.size()));
  const double bound = fan_in > 0 ? 1 / std::sqrt(fan_in) : 0;
  init::uniform_(weight, -bound, bound);
  return {weight, has_bias ? init::uniform_(new_parameter(name, {outputs}), -bound, bound) : Tensor()};
}

void require_groups(const char* name, std::int64_t in_channels, std::int64_t out_channels, std::int64_t groups) {
  if (groups < 1 || in_channels % groups != 0 || out_channels % groups != 0)
    fail(name, in_channels, " and ", out_channels, " channels do not divide into ", groups, " groups");
}

}  // namespace

void Layer::hold(const Tensor& weight, const Tensor& bias) {
  if (weight.defined()) weight_ = register_parameter("weight", weight);
  if (bias.defined()) bias_ = register_parameter("bias", bias);
}

Linear::Linear(std::int64_t in_features, std::int64_t out_features, const LinearOptions& options) {
  const auto [weight, bias] = initial_values("Linear", {out_features, in_features}, options.bias, out_features);
  hold(weight, bias);
}

Linear::Linear(const Tensor& weight, const Tensor& bias) {
  if (array_of(weight, "Linear").rank() != 2) fail("Linear", "the weight must be [out, in], but is ", array_of(weight));
  hold(weight, bias);
}

Tensor Linear::forward(const Tensor& x) {
  const std::shared_ptr<ModuleState> wrapper = ModuleAccess::state(*this).wrapper.lock();
  const std::shared_ptr<Module> adapted = wrapper ? wrapper->as_child.lock() : nullptr;
  return adapted ? (*adapted)(x) : linear(x, weight(), bias());
}

Conv2d::Conv2d(std::int64_t in_channels, std::int64_t out_channels, Size2d kernel_size, const Conv2dOptions& options)
    : options_{options.stride, options.padding, options.dilation, options.groups} {
  require_groups("Conv2d", in_channels, out_channels, options.groups);
  const Shape shape{out_channels, in_channels / options.groups, kernel_size.height, kernel_size.width};
  const auto [weight, bias] = initial_values("Conv2d", shape, options.bias, out_channels);
  hold(weight, bias);
}

Conv1d::Conv1d(std::int64_t in_channels, std::int64_t out_channels, std::int64_t kernel_size,
               const Conv1dOptions& options)
    : options_{options.stride, options.padding, options.dilation, options.groups} {
  require_groups("Conv1d", in_channels, out_channels, options.groups);
  const Shape shape{out_channels, in_channels / options.groups, kernel_size};
  const auto [weight, bias] = initial_values("Conv1d", shape, options.bias, out_channels);
  hold(weight, bias);
}

ConvTranspose2d::ConvTranspose2d(std::int64_t in_channels, std::int64_t out_channels, Size2d kernel_size,
                                 const ConvTranspose2dOptions& options)
    : options_{options.stride, options.padding, options.output_padding, options.dilation, options.groups} {
  require_groups("ConvTranspose2d", in_channels, out_channels, options.groups);
  const Shape shape{in_channels, out_channels / options.groups, kernel_size.height, kernel_size.width};
  const auto [weight, bias] = initial_values("ConvTranspose2d", shape, options.bias, out_channels);
  hold(weight, bias);
}

Embedding::Embedding(std::int64_t count, std::int64_t width, const EmbeddingOptions& options) : options_(options) {
  checked_numel("Embedding", {count, width});
  const std::int64_t padding = options.padding_idx.value_or(0);
  if (options.padding_idx && (padding < -count || padding >= count)) fail_index("Embedding", padding, count);
  const Tensor rows = init::normal_(new_parameter("Embedding", {count, width}));
  if (options.padding_idx) rows.detach()[padding].fill_(0);
  hold(rows, {});
}

Dropout::Dropout(double p) : p_(p) { require_probability("Dropout", "p", p); }

void Sequential::become_list() { ModuleAccess::state(*this).is_list = true; }

std::size_t Sequential::size() const { return ModuleAccess::state(*this).children.size(); }

Module& Sequential::operator[](std::size_t index) const {
  if (index >= size()) fail("Sequential", "the index ", index, " is out of range for ", size(), " modules");
  return *ModuleAccess::state(*this).children[index].second;
}

Tensor Sequential::forward(const Tensor& x) {
  Tensor y = x;
  for (const auto& [name, layer] : ModuleAccess::state(*this).children) y = (*layer)(y);
  return y;
}

}  // namespace mantissa::nn
