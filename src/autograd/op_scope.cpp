#include "op_scope.h"

#include <cmath>

#include "../tensor/kernels.h"

namespace mantissa::detail {

OpScope::OpScope(const OpInfo& op, std::span<Tensor* const> inputs, Inputs need) {
  const Array* first = nullptr;
  DType excluded = DType::boolean;
  for (const Tensor* input : inputs) {
    if (!input) continue;
    const TensorState& state = state_of(*input, op.name);
    if (!first) first = &state.array;
    require_same_device(op.name, *first, state.array);
    DType& widest = policy() && state.array.storage()->is_excluded ? excluded : dtype_;
    widest = promote_types(widest, state.array.dtype());
  }
  if (!is_floating(dtype_)) dtype_ = promote_types(dtype_, excluded);
  if (!is_floating(dtype_)) {
    if (need >= Inputs::real) dtype_ = default_dtype();
  } else if (const Policy* policy = policy_.previous()) {
    dtype_ = policy->dtype_for(op, dtype_);
  }
  if (need == Inputs::as_given) return;
  const DType target = need == Inputs::wide ? compute_type(dtype_) : dtype_;
  for (Tensor* input : inputs) {
    if (!input) continue;
    const DType dtype = array_of(*input).dtype();
    if (dtype != target && (need != Inputs::any || is_floating(dtype))) *input = cast(*input, target);
  }
}

// Only a weight's data is cached. Every use gets an entry of its own, so the uses' gradients are summed in the
// weight's dtype, and a use under NoGrad cannot cut a later one off.
Tensor cast(const Tensor& x, DType dtype) {
  const Array& array = array_of(x);
  if (array.dtype() == dtype) return x;
  const bool narrows = size_of(dtype) < size_of(array.dtype());
  Tensor result = wrap(narrows ? cast_weight(array, dtype) : convert(array, dtype));
  if (Entry* entry = record(result, "cast", {&x})) {
    // The gradient goes from the op's f32 accumulator straight to the wider dtype, never through 16 bits.
    entry->grad_dtype = promote_types(dtype, entry->inputs[0].entry->grad_dtype);
    entry->backward = pass_gradient;
  }
  return result;
}

std::vector<std::string_view> op_names() {
#define ROW(name, ...) #name,
  std::vector<std::string_view> names{MANTISSA_OPS(ROW) MANTISSA_ELEMENTWISE(ROW)};
#undef ROW
  std::erase_if(names,
                [](std::string_view name) { return name == "copy" || name == "logit_loss"; });  // parts of others
  return names;
}

void require_storable(const char* op, double value, DType dtype) {
  if (is_floating(dtype)) return;
  const double limit = dtype == DType::i64 ? 0x1p53 : dtype == DType::i32 ? 0x1p31 : dtype == DType::u8 ? 256 : 2;
  const double lowest = size_of(dtype) == 1 ? 0 : -limit;
  if (dtype == DType::i64 && std::abs(value) >= limit && std::isfinite(value)) {
    fail(op, "the number ", value, " is beyond 2^53, where a scalar could have lost digits: use from_vector");
  }
  if (value != std::floor(value) || value < lowest || value >= limit) fail(op, dtype, " cannot hold the value ", value);
}

void require_probability(const char* op, const char* name, double p) {
  if (!(p >= 0 && p <= 1)) fail(op, name, " must be from 0 to 1, but is ", p);
}

Array index_array(const char* op, const Tensor& index) {
  const Array& array = array_of(index, op);
  if (is_floating(array.dtype()) || array.dtype() == DType::boolean) {
    fail(op, "indices must be integers, but got ", array, ": make them with DType::i64");
  }
  return convert(array, DType::i64);
}

}  // namespace mantissa::detail
