#include "muon.h"

#include "../autograd/ops/ops.h"
#include "../autograd/tensor_state.h"
#include "../tensor/kernels.h"
#include "checks.h"

namespace mantissa::optim {

using namespace detail;

namespace {

/// beta c + alpha a b, for bf16 matrices, rounded once.
Tensor add_product(double beta, const Tensor& c, double alpha, const Tensor& a, const Tensor& b) {
  return (beta * c.to(DType::f32) + alpha * wrap(multiply(array_of(a), array_of(b), nullptr, DType::f32)))
      .to(DType::bf16);
}

/// Each step maps every singular value s to a s + b s^3 + c s^5, and leaves the singular vectors alone.
Tensor orthogonalized(const Tensor& matrix, const MuonOptions& options, double eps) {
  if (matrix.size(0) > matrix.size(1))  // x x' should be the smaller square
    return transpose(orthogonalized(transpose(matrix, 0, 1), options, eps), 0, 1);
  const auto [a, b, c] = options.ns_coefficients;
  Tensor x = matrix.to(DType::bf16);
  x = x / maximum(norm(x), eps);
  for (std::int64_t step = 0; step < options.ns_steps; ++step) {
    const Tensor gram = matmul(x, transpose(x, 0, 1));
    x = add_product(a, x, 1, add_product(b, gram, c, gram, gram), x);
  }
  return x;
}

}  // namespace

Muon::Muon(const std::vector<Tensor>& parameters, const MuonOptions& options)
    : Optimizer(parameters, options.lr, "Muon"), options_(options) {
  Muon::check_group({});
  require_matrices();
  require_at_least("Muon", "ns_steps", options.ns_steps, 0);
  for (const double each : options.ns_coefficients) {
    if (!std::isfinite(each)) fail("Muon", "the ns_coefficients must be finite, but one is ", each);
  }
}

void Muon::check_group(const GroupOptions& group) const {
  if (group.beta1 || group.beta2) fail("Muon", "has no beta1 or beta2");
  require_fraction("Muon", "momentum", group.momentum.value_or(options_.momentum));
  require_at_least("Muon", "weight_decay", group.weight_decay.value_or(options_.weight_decay), 0);
  const double eps = group.eps.value_or(options_.eps);
  if (!(eps > 0) || std::isinf(eps)) fail("Muon", "eps must be finite and above 0, but is ", eps);
}

void Muon::require_matrices() const {
  for (std::size_t p = 0; p < parameters().size(); ++p) {
    if (parameters()[p].dim() != 2)
      fail("Muon", "takes only matrices, but parameter ", p, " is ", array_of(parameters()[p]), ": give it to AdamW");
  }
}

void Muon::update() {
  require_matrices();  // a group may have been added
  for (const Tensor& weight : parameters()) {
    const Tensor& gradient = weight.grad();
    if (!gradient.defined() || weight.numel() == 0) continue;
    const GroupOptions& group = group_options(group_of(weight));
    const double lr = current_lr(group_of(weight)), momentum = group.momentum.value_or(options_.momentum);
    const Tensor mean = state(weight, "momentum_buffer");
    mean.copy_(momentum * mean + (1 - momentum) * gradient);
    const Tensor direction = options_.nesterov ? momentum * mean + (1 - momentum) * gradient : mean;

    const auto rows = static_cast<double>(weight.size(0)), columns = static_cast<double>(weight.size(1));
    const double gain = options_.adjust_lr == MuonScaling::original ? std::sqrt(std::max(1.0, rows / columns))
                                                                    : 0.2 * std::sqrt(std::max(rows, columns));
    const Tensor change = orthogonalized(direction, options_, group.eps.value_or(options_.eps)).to(weight.dtype());
    weight.copy_((1 - lr * group.weight_decay.value_or(options_.weight_decay)) * weight - lr * gain * change);
  }
}

}  // namespace mantissa::optim
