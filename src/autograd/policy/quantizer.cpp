#include "quantizer.h"

#include "../../tensor/kernels.h"
#include "../ops/creation.h"
#include "../ops/ops.h"
#include "../ops/round_to_format.h"

namespace mantissa::detail {
namespace {

Quantized swapped(const Quantized& matrix) {
  const bool has_blocks = matrix.step.defined() && matrix.step.rank() == 2;
  return {matrix.codes.transposed(0, 1), has_blocks ? matrix.step.transposed(0, 1) : matrix.step};
}

/// An operand for the product that sums over its rows. `q` was made for the one that sums over its columns.
Quantized down_columns(Quantizer& quantizer, Role role, const Array& values, const Quantized& q) {
  if (!quantizer.serves_both_products(role) || !q.codes.defined()) return quantizer.quantize(role, values, 0, {});
  return {q.by_columns.defined() ? q.by_columns : q.codes, q.step};
}

bool is_fp8(const Quantized& q) { return size_of(q.codes.dtype()) == 1; }

Tensor product(const Quantized& a, const Quantized& b, const Array* bias, DType dtype) {
  return wrap(multiply(a.codes, b.codes, bias, dtype, is_fp8(a) ? ProductOp::fp8 : ProductOp::exact,
                       {if_defined(a.step), if_defined(b.step)}));
}

/// The f32 values that the codes stand for.
Array dequantized(const Quantized& q) {
  if (!q.step.defined()) return convert(q.codes, DType::f32);
  Tensor steps = wrap(q.step);
  for (std::int64_t axis = 0; axis < steps.dim(); ++axis) {
    const std::int64_t size = q.codes.shape()[axis];
    if (steps.size(axis) == size) continue;
    steps = index_select(steps, axis, floor(arange(size, DType::f64, steps.device()) / 128).to(DType::i64));
  }
  return array_of(wrap(q.codes).to(DType::f32) * steps);
}

/// Those values with the history of the operand, of `shape`, that they were made from.
Tensor on_tape(const Tensor& original, const Shape& shape, const Quantized& q, std::int64_t axis) {
  if (!q.is_transformed) return standing_for(original, dequantized(q));
  // The transform is linear, so its history needs none of the operand's values, which were not saved.
  const Tensor zeros = standing_for(original, filled(shape, 0, DType::f32, q.codes.device()));
  return standing_for(hadamard_transform(zeros, axis), dequantized(q));
}

/// The backward of a quantised linear layer. The codes of the input and of the weight are its saved values.
struct QuantizedBackward {
  std::shared_ptr<Quantizer> quantizer;
  Quantized input, weight;  // without their codes
  bool has_bias;

  void operator()(Backward& b) const {
    Quantized x = input, w = weight;
    x.codes = b.saved_array(0);
    w.codes = b.saved_array(1);
    const Tensor& gradient = b.grad();
    Extras extras{.by_columns = b.needs(1)};
    if (has_bias && b.needs(2) && !is_grad_enabled()) extras.column_sums = b.dtype(2);
    const bool needs_rows = b.needs(0) || quantizer->serves_both_products(Role::gradient);
    const Quantized g = needs_rows ? quantizer->quantize(Role::gradient, array_of(gradient), 1, extras) : Quantized();
    const Quantized down = b.needs(1) ? down_columns(*quantizer, Role::gradient, array_of(gradient), g) : Quantized();
    if (is_grad_enabled()) {  // the same products on the same rounded values, as ops that go on the tape
      if (b.needs(0))
        b.give(0, matmul(on_tape(gradient, gradient.shape(), g, 1), on_tape(b.saved(1), b.shape(1), w, 0)));
      if (b.needs(1)) {
        b.give(1, matmul(transpose(on_tape(gradient, gradient.shape(), down, 0), 0, 1),
                         on_tape(b.saved(0), b.shape(0), x, 0)));
      }
    } else {
      if (b.needs(0)) b.give(0, product(g, w, nullptr, b.dtype(0)));
      if (b.needs(1)) b.give(1, product(swapped(down), x, nullptr, b.dtype(1)));
    }
    if (has_bias) b.give(2, g.column_sums.defined() ? wrap(g.column_sums) : gradient);
  }
};

}  // namespace

Tensor standing_for(const Tensor& original, Array values) {
  Tensor result = wrap(std::move(values));
  state_of(result).entry = state_of(original).entry;
  return result;
}

Tensor simulated(const OpScope& scope, const Tensor& operand, std::int64_t axis) {
  const std::shared_ptr<Quantizer> plan = scope.quantizer();
  if (!plan) return operand;
  const Array& values = array_of(operand);
  const Role role = values.storage()->is_weight ? Role::weight : Role::input;
  return standing_for(operand, plan->round(role, values, values.rank() > 1 ? axis : 0));
}

Tensor simulating_gradient(const OpScope& scope, Tensor result, std::int64_t axis) {
  const std::shared_ptr<Quantizer> plan = scope.quantizer();
  if (!plan || !result.requires_grad()) return result;
  Tensor same = result.detach();
  put_on_tape(same, "round_gradient", {&result})->backward = [plan, axis](Backward& b) {
    b.give(0, standing_for(b.grad(), plan->round(Role::gradient, array_of(b.grad()), axis)));
  };
  return same;
}

// Forward and the input's gradient sum over the features. The weight's gradient sums over the batch.
Tensor quantized_linear(const Tensor& x, const Tensor& weight, const Tensor& bias, DType dtype,
                        std::shared_ptr<Quantizer> quantizer) {
  if (BlockRun* block = thread_state().block_run) quantizer = block->next_quantizer(quantizer);
  const Quantized qx = quantizer->quantize(Role::input, array_of(x), 1, {is_grad_enabled() && weight.requires_grad()});
  const Quantized qw = quantizer->quantize(Role::weight, array_of(weight), 1, {is_grad_enabled() && x.requires_grad()});
  Tensor y = product(qx, swapped(qw), array_if(bias), dtype);
  const Tensor* inputs[] = {&x, &weight, &bias};
  Entry* entry =
      put_on_tape(y, is_fp8(qx) ? "linear_fp8" : "linear_simulated", std::span(inputs, bias.defined() ? 3 : 2));
  if (!entry) return y;

  auto save = [&](bool is_needed, Role role, const Tensor& operand, const Quantized& q) {
    Quantized kept = is_needed ? down_columns(*quantizer, role, array_of(operand), q) : Quantized();
    entry->save(is_needed ? standing_for(operand, std::exchange(kept.codes, {})) : Tensor());  // in FP8, a byte each
    return kept;
  };
  const Quantized input = save(entry->wants(1), Role::input, x, qx);
  entry->backward =
      QuantizedBackward{quantizer, input, save(entry->wants(0), Role::weight, weight, qw), bias.defined()};
  return y;
}

}  // namespace mantissa::detail
