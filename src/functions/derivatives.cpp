// Jacobians, Hessians and tangents, all from backward passes.
#include <algorithm>

#include "../autograd/ops/common.h"
#include "../autograd/ops/creation.h"
#include "../tensor/kernels.h"
#include "functions.h"

namespace mantissa {

using namespace detail;
using std::int64_t;

namespace {

using OfTensor = std::function<Tensor(const Tensor&)>;

/// A function at a point, on the tape even under `NoGrad`.
class Evaluated {
 public:
  Evaluated(const char* op, const OfTensor& f, const Tensor& x) {
    require_floating(op, x);
    // The function gets a tensor of its own, so that a use of `x` itself in there is a constant.
    const bool follows_x = caller_.previous() && x.requires_grad();
    point = follows_x ? clone(x) : clone(x.detach()).requires_grad_();
    value = f(point);
    if (!value.defined() || !is_floating(value.dtype()))
      fail(op, "the function must return a floating tensor, but returned ",
           value.defined() ? to_string(array_of(value)) : "none");
    keeps_history = caller_.previous() && (follows_x || uses_parameters());
  }

  /// The seed times the Jacobian. Where the value does not depend on the point, that is zeros.
  Tensor pulled_back(const Tensor& seed, bool create_graph) const {
    if (!value.requires_grad()) return zeros_like(point);
    const GradOptions options{.seed = seed, .retain_graph = true, .create_graph = create_graph, .allow_unused = true};
    const Tensor gradient = grad(value, {point}, options)[0];
    return gradient.defined() ? gradient : zeros_like(point);
  }

  Tensor point, value;
  bool keeps_history = false;  // like any op's, the results have one only if something outside wants a gradient

 private:
  bool uses_parameters() const {
    if (!value.requires_grad()) return false;
    std::vector<std::ptrdiff_t> edges;
    return std::ranges::any_of(reverse_topological_order(*state_of(value).entry, edges), [&](const Entry* entry) {
      return entry->is_leaf() && entry != state_of(point).entry.get() && !entry->keeper.expired();
    });
  }

  WithGrad caller_;
};

/// The user's own function, which says so if its result has lost its history. A derivative of it may well be constant.
OfTensor checking_history(const char* op, const OfTensor& f) {
  if (!f) fail(op, "got no function");
  return [op, &f](const Tensor& x) {
    Tensor y = f(x);
    if (y.defined() && is_floating(y.dtype()) && !y.requires_grad()) {
      warn(text(op, ": the function's result has no history, so its derivative is taken for 0. If it is no constant, ",
                "look for NoGrad, detach or a compiled function in it"));
    }
    return y;
  };
}

Tensor jacobian_of(const char* op, const OfTensor& f, const Tensor& x) {
  const Evaluated at(op, f, x);
  const WithPolicy no_casts(nullptr);
  Shape shape = at.value.shape();
  for (const int64_t size : x.shape()) shape.push_back(size);
  checked_numel(op, shape);
  if (at.value.numel() == 0) return expand(at.pulled_back(zeros_like(at.value), at.keeps_history), shape);
  const Tensor places = reshape(arange(at.value.numel(), DType::i64, at.value.device()), at.value.shape());
  std::vector<Tensor> rows;
  rows.reserve(places.numel());
  for (int64_t i = 0; i < places.numel(); ++i)
    rows.push_back(at.pulled_back((places == i).to(at.value.dtype()), at.keeps_history));
  return reshape(stack(std::move(rows)), shape);
}

}  // namespace

Tensor jacobian(const OfTensor& f, const Tensor& x) {
  return jacobian_of("jacobian", checking_history("jacobian", f), x);
}

Tensor hessian(const OfTensor& f, const Tensor& x) {
  auto gradient = [&](const Tensor& point) {
    const Evaluated at("hessian", checking_history("hessian", f), point);
    if (at.value.numel() != 1) fail("hessian", "the function must return one value, but returned ", array_of(at.value));
    return at.pulled_back(ones_like(at.value), true);
  };
  return jacobian_of("hessian", gradient, x);
}

// Backward takes a seed u to J' u, which is linear in u. So backward through that takes a tangent v to J v, at any u.
Jvp jvp(const OfTensor& f, const Tensor& x, const Tensor& tangent) {
  require_floating("jvp", tangent);
  if (tangent.shape() != array_of(x, "jvp").shape())
    fail("jvp", "the tangent ", array_of(tangent), " must have the shape of ", array_of(x));
  require_same_device("jvp", array_of(x), array_of(tangent));
  const bool follows_tangent = is_grad_enabled() && tangent.requires_grad();
  const Evaluated at("jvp", checking_history("jvp", f), x);
  const Tensor seed = ones_like(at.value).requires_grad_();
  const Tensor transposed = at.pulled_back(seed, true);
  const GradOptions options{.seed = tangent.to(transposed.dtype()),
                            .retain_graph = true,
                            .create_graph = at.keeps_history || follows_tangent,
                            .allow_unused = true};
  const Tensor pushed = transposed.requires_grad() ? grad(transposed, {seed}, options)[0] : Tensor();
  if (!pushed.defined()) {
    require("jvp", array_of(all(transposed == 0)),
            "a backward of the function is not differentiable: write that of a Function with ops");
  }
  return {at.keeps_history ? at.value : at.value.detach(), pushed.defined() ? pushed : zeros_like(at.value)};
}

}  // namespace mantissa
