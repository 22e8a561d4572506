#include "research.h"

#include "../samples/support/llama.h"

namespace research {

using namespace mantissa;

namespace {

template <class Function>
std::function<void()> repeated(bool compiled, const Function& function, const Tensor& argument) {
  return [=, program = compile(function)] { compiled ? void(program(argument)) : void(function(argument)); };
}

}  // namespace

std::function<void()> decode(const Setting& setting) {
  const std::int64_t context = setting.sizes.at("context");
  support::Llama model({49152, 8192, setting.sizes.at("layers"), 576, 1536, 9, 3, 64, 1e-5, 1e5, true});
  amp::Precision precision(setting.mode == "fp32" ? "fp32" : setting.mode + "-true");
  model.requires_grad_(false).to(setting.device);
  precision.setup(model);
  const auto cache = model.new_cache(1, 2 * context, precision.compute_dtype());
  auto next_after = [=](const Tensor& tokens, const Tensor& positions) {
    const auto scope = precision.forward_context();
    return argmax(model(tokens, positions, cache), -1, true);
  };
  const Tensor token =
      next_after(randint(0, 49152, {1, context}, DType::i64, setting.device), arange(context, {}, setting.device));
  return repeated(
      setting.compiled, [=](const Tensor& position) { return next_after(token, position); },
      full({1}, static_cast<double>(context), DType::i64, setting.device));
}

std::function<void()> gaussian_process(const Setting& setting) {
  const std::int64_t n = setting.sizes.at("n");
  const DType dtype = setting.mode == "fp64" ? DType::f64 : DType::f32;
  const Tensor x = randn({n, 4}, dtype, setting.device), y = randn({n, 1}, dtype, setting.device);
  const Tensor distances = sum(square(unsqueeze(x, 1) - x), -1), identity = eye(n, dtype, setting.device);
  const Tensor logarithms = parameter(tensor({0, 0, -2}, {3}, dtype, setting.device));
  auto gradient = [=](const Tensor& targets) {
    const Tensor p = exp(logarithms);
    const Tensor l = linalg::cholesky(p[0] * exp(distances * (-0.5 / p[1])) + p[2] * identity);
    const Tensor loss = 0.5 * sum(square(linalg::solve_triangular(l, targets))) + sum(log(diagonal(l)));
    return grad(loss, {logarithms})[0];
  };
  return repeated(setting.compiled, gradient, y);
}

std::function<void()> transposed_convolution(const Setting& setting) {
  const std::int64_t batch = setting.sizes.at("batch"), c = setting.sizes.at("channels"),
                     side = setting.sizes.at("side");
  auto random = [&](const Shape& shape) { return randn(shape, DType::f32, setting.device); };
  const std::vector<Tensor> inputs{parameter(random({batch, 2 * c, side, side})), parameter(random({2 * c, c, 4, 4})),
                                   parameter(random({c}))};
  auto gradients = [=](const Tensor& seed) {
    const Tensor y = conv_transpose2d(inputs[0], inputs[1], inputs[2], {.stride = 2, .padding = 1});
    std::vector<Tensor> results = grad(y, inputs, {.seed = seed});
    results.push_back(y.detach());
    return results;
  };
  return repeated(setting.compiled, gradients, random({batch, c, 2 * side, 2 * side}));
}

}  // namespace research
