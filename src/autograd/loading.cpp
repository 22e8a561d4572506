#include "loading.h"

#include "../tensor/backend.h"
#include "../tensor/thread_state.h"
#include "ops/creation.h"
#include "ops/ops.h"
#include "tape.h"

namespace mantissa::detail {

void require_fits(const char* op, const std::string& what, const Tensor& values, DType dtype, const char* advice) {
  const bool is_same_kind = is_floating(values.dtype()) == is_floating(dtype);
  if (is_same_kind ? promote_types(values.dtype(), dtype) == dtype : is_floating(values.dtype())) return;
  const Bookkeeping bookkeeping;
  const Tensor given = values.detach();
  const Tensor converted = given.to(dtype);
  const Tensor lost =
      is_floating(dtype) ? isfinite(given) && !isfinite(converted) : converted.to(given.dtype()) != given;
  if (any(lost).item() == 0) return;
  const Tensor worst =
      flatten(given)[argmax(flatten(where(lost, abs(given.to(DType::f64)), 0)), 0).to_vector<std::int64_t>()[0]];
  fail(op, what, " reaches ",
       is_floating(given.dtype()) ? text(worst.item()) : text(worst.to_vector<std::int64_t>()[0]), ", which ", dtype,
       " cannot hold", advice);
}

void load_values(const Tensor& target, const Tensor& source) {
  target.copy_(source);
  WeightState* weight = state_of(target).weight.get();
  if (!weight || !weight->has_remainder() || source.dtype() == target.dtype()) return;

  // The remainder is replaced and not overwritten, so that a checkpoint that fails later can put the old one back.
  const Tensor remainder = zeros(target.shape(), weight->remainder_dtype, target.device());
  const Tensor precise = source.to(DType::f32).to(target.device());
  const Array* out[kind::Update::outputs_each] = {&array_of(target), &array_of(remainder)};
  const Array* in[kind::Update::gradients + 1] = {};
  in[kind::Update::gradients] = &array_of(precise);
  launch({"assign", kind::Update{UpdateOp::assign}, DType::f32, {out, std::size(out)}, {in, std::size(in)}});
  weight->remainder = remainder;
  ++array_of(target).storage()->revision;  // a recorded program has the old remainder in it
}

}  // namespace mantissa::detail
