#include "quantizer.h"

#include "../tensor/kernels.h"
#include "op_scope.h"
#include "ops.h"

namespace mantissa::detail {
namespace {

Array times(const Array& a, const Array& b) {
  Array result(a.shape(), DType::f32, a.device());
  map_into(result, MapOp::mul, 0, DType::f32, {.arrays = {&a, &b}});
  return result;
}

Quantized swapped(const Quantized& matrix) { return {matrix.codes.transposed(0, 1), matrix.step}; }

Tensor product(const Quantized& a, const Quantized& b, const Array* bias, DType dtype) {
  const Array scale = times(a.step, b.step);
  return wrap(multiply(a.codes, b.codes, bias, dtype, ProductOp::fp8, &scale));
}

/// Other numbers with the history of `original`, which is what makes a rounding straight-through.
Tensor standing_for(const Tensor& original, Array values) {
  Tensor result = wrap(std::move(values));
  state_of(result).entry = state_of(original).entry;
  return result;
}

Tensor dequantized(const Tensor& original, const Quantized& q) {
  return standing_for(original, times(q.codes, q.step));
}

}  // namespace

Tensor quantized_linear(const Tensor& x, const Tensor& weight, const Tensor& bias, DType dtype,
                        const std::shared_ptr<Quantizer>& quantizer) {
  const Quantized qx = quantizer->quantize(Role::input, array_of(x));
  const Quantized qw = quantizer->quantize(Role::weight, array_of(weight));
  Tensor y = product(qx, swapped(qw), array_if(bias), dtype);
  const Tensor* inputs[] = {&x, &weight, &bias};
  Entry* entry = record(y, "linear_fp8", std::span(inputs, bias.defined() ? 3 : 2));
  if (!entry) return y;

  entry->save(entry->wants(1) ? standing_for(x, qx.codes) : Tensor());  // one byte for each value
  entry->save(entry->wants(0) ? standing_for(weight, qw.codes) : Tensor());
  entry->backward = [quantizer, x_step = qx.step, w_step = qw.step, has_bias = bias.defined()](Backward& b) {
    const Quantized input{b.saved_array(0), x_step};
    const Quantized w{b.saved_array(1), w_step};
    const Quantized g = quantizer->quantize(Role::gradient, array_of(b.grad()));
    if (is_grad_enabled()) {  // the same products on the same rounded values, as ops that can be recorded
      const Tensor rounded = dequantized(b.grad(), g);
      if (b.needs(0)) b.give(0, matmul(rounded, dequantized(b.saved(1), w)));
      if (b.needs(1)) b.give(1, matmul(transpose(rounded, 0, 1), dequantized(b.saved(0), input)));
    } else {
      if (b.needs(0)) b.give(0, product(g, w, nullptr, b.dtype(0)));
      if (b.needs(1)) b.give(1, product(swapped(g), input, nullptr, b.dtype(1)));
    }
    if (has_bias) b.give(2, b.grad());
  };
  return y;
}

}  // namespace mantissa::detail
