// Every elementwise op, its backward, and the writes in place, all from the table in tensor/elementwise.h.
#include <cmath>

#include "../../tensor/generator.h"
#include "../../tensor/kernels.h"
#include "../../tensor/philox.h"
#include "../../tensor/snapshot.h"
#include "../observer.h"
#include "common.h"
#include "creation.h"
#include "model_ops.h"
#include "ops.h"

namespace mantissa {

using namespace detail;

namespace {
Tensor elementwise(MapOp id, std::initializer_list<Operand> operands);
}

template <>
Tensor formula::tanh_derivative(const Tensor& a, const Tensor& y) {
  return elementwise(MapOp::tanh_derivative, {a, y});
}

template <>
Tensor formula::tanh_derivative(const Tensor& a) {
  return tanh_derivative(a, mantissa::tanh(a));
}

template <>
Tensor formula::tanh_curvature(const Tensor& a, const Tensor& y, const Tensor& derivative) {
  return elementwise(MapOp::tanh_curvature, {a, y, derivative});
}

template <>
Tensor formula::gate_slope(const Tensor& u, const Tensor& /*s*/) {
  return 0.25 * tanh_derivative(0.5 * u);
}

template <>
Tensor formula::normal_cdf(const Tensor& a) {
  return elementwise(MapOp::normal_cdf, {a});
}

namespace {

/// The derivatives as Tensor ops, which can go on the tape themselves.
struct Composed {
  using Function = Tensor (*)(const formula::Args<Tensor>&);

  template <class F, MapOp, int variant>
  static constexpr Function function() {
    if constexpr (variant > 0) return [](const formula::Args<Tensor>& x) { return formula::evaluate<F, variant>(x); };
    return nullptr;
  }
};

/// The backward of any elementwise op. It saved the slots in `saved`, in order; the others were scalars, or unread.
struct MapBackward {
  MapOp op;
  DType compute;
  unsigned saved;
  std::array<double, 4> scalars;

  void operator()(Backward& b) const {
    for (int input = 0; input + 1 < info(op).variants; ++input) {
      if (!b.needs(input)) continue;
      b.give(input, info(op).passes_g[input] ? b.grad() : is_grad_enabled() ? composed(b, input) : fused(b, input));
    }
  }

  Tensor fused(Backward& b, int input) const {
    const Array& g = array_of(b.grad());
    MapInputs in{.scalars = scalars};
    for (int slot = 0, next = 0; slot < slot_g; ++slot) {
      if (saved >> slot & 1) in.arrays[slot] = &b.saved_array(next++);
    }
    in.arrays[slot_g] = &g;
    // The gradient of a broadcast input is still to be summed, so it is not rounded yet.
    const bool is_final = b.shape(input) == g.shape();
    if (is_final && compute == DType::f32) b.skip_cast(input);
    Array result(g.shape(), is_final ? b.dtype(input) : compute, g.device());
    map_into(result, op, 1 + input, compute, in);
    return wrap(std::move(result));
  }

  Tensor composed(const Backward& b, int input) const {
    Tensor x[slot_g];
    for (int slot = 0, next = 0; slot < slot_g; ++slot) {
      if (saved >> slot & 1) {
        x[slot] = b.saved(next++).to(compute);
      } else if (info(op).slots[1 + input] >> slot & 1) {
        x[slot] = full({}, scalars[slot], compute, b.grad().device());
      }
    }
    const auto derivative = MapFunctions<Composed>::table[static_cast<int>(op)][1 + input];
    return derivative({x[slot_a], x[slot_b], x[slot_c], x[slot_y], b.grad().to(compute)});
  }
};

/// `tanh` and `sigmoid` save their input for the digits of their derivative, but the user is free to overwrite it.
void keep_from_writes(Entry::Saved& value) {
  if (recorder()) return;
  value.array = has_snapshots(value.array) ? snapshot(value.array) : detail::clone(value.array);
  value.version = value.array.storage()->version;
}

std::string describe(std::initializer_list<Operand> operands) {
  std::string result;
  for (const Operand& operand : operands) {
    const Tensor* tensor = Access::tensor(operand);
    if (tensor) result += text(result.empty() ? "" : " and ", array_of(*tensor));
  }
  return result;
}

/// The dtype of an op whose tensors promote to `dtype`, once its kind and its C++ numbers have had their say.
DType with_scalars(const MapInfo& op, DType dtype, std::initializer_list<Operand> operands) {
  if (is_floating(dtype)) return dtype;
  bool real = op.yields == Yields::real;
  for (const Operand& operand : operands) {
    if (Access::tensor(operand)) continue;
    real |= !Access::is_integer(operand);
    if (dtype == DType::boolean) dtype = DType::i64;
  }
  if (real) return op.yields == Yields::boolean ? DType::f64 : default_dtype();  // f64 compares integers exactly
  for (const Operand& operand : operands) {
    if (!Access::tensor(operand) && op.yields == Yields::same) require_storable(op.name, Access::value(operand), dtype);
  }
  if (dtype == DType::boolean && (&op == &info(MapOp::sub) || &op == &info(MapOp::neg))) {
    fail(op.name, "booleans have no sign: use logical_xor or logical_not, or convert them with to()");
  }
  return dtype;
}

Tensor elementwise(MapOp id, std::initializer_list<Operand> operands) {
  const MapInfo& op = info(id);
  Tensor x[slot_g];
  Tensor* tensors[3] = {};
  MapInputs in;
  for (int i = 0; i < op.inputs; ++i) {
    const Operand& operand = operands.begin()[i];
    in.scalars[i] = Access::value(operand);
    if (const Tensor* tensor = Access::tensor(operand)) tensors[i] = &(x[i] = *tensor);
  }
  const bool is_reciprocal = id == MapOp::div && !tensors[0];  // a number over a tensor needs as much range as that
  const OpScope scope({.name = op.name, .cast = is_reciprocal ? CastClass::deny : op.cast, .widens = true}, tensors,
                      Inputs::any);
  const DType dtype = with_scalars(op, scope.dtype(), operands);

  // A comparison sees a number as the tensor's dtype would hold it, so that `full({}, 0.1, f16) == 0.1`.
  if (op.yields == Yields::boolean && is_floating(dtype) && size_of(dtype) < 4) {
    for (double& scalar : in.scalars) {
      const double rounded = decode(encode(scalar, format_of(dtype)), format_of(dtype));
      if (std::isfinite(rounded)) scalar = rounded;
    }
  }

  Shape shape;
  const Array* first = nullptr;
  for (int i = 0; i < op.inputs; ++i) {
    if (!tensors[i]) continue;
    in.arrays[i] = &array_of(x[i]);
    if (!first) shape = (first = in.arrays[i])->shape();
    if (!broadcast_with(shape, in.arrays[i]->shape()))
      fail(op.name, "cannot broadcast ", describe(operands), " together");
  }
  if (!first) fail(op.name, "needs at least one tensor, but got only numbers");

  Array result(shape, op.yields == Yields::boolean ? DType::boolean : dtype, first->device());
  map_into(result, id, 0, compute_type(dtype), in);
  x[slot_y] = wrap(std::move(result));

  if (Entry* entry = put_on_tape(x[slot_y], op.name, std::span<const Tensor* const>(tensors, op.inputs))) {
    unsigned read = op.for_higher;
    unsigned saved = 0;
    for (int i = 0; i + 1 < op.variants; ++i) read |= entry->wants(i) ? op.slots[1 + i] : 0;
    for (int slot = 0; slot < slot_g; ++slot) {
      if (!(read >> slot & 1) || !x[slot].defined()) continue;
      entry->save(x[slot]);
      if (slot == slot_a && (id == MapOp::tanh || id == MapOp::sigmoid)) keep_from_writes(entry->saved.back());
      saved |= 1U << slot;
    }
    entry->backward = MapBackward{id, compute_type(dtype), saved, in.scalars};
  }
  return std::move(x[slot_y]);
}

}  // namespace

Array detail::writable(const char* op, const Tensor& target, const Tensor* source) {
  const Array& to = array_of(target, op);
  if (source) array_of(*source, op);
  if (is_grad_enabled() && (target.requires_grad() || (source && source->requires_grad()))) {
    fail(op, "a write in place has no gradient, and ", target.requires_grad() ? "the target " : "the source ",
         target.requires_grad() ? to : array_of(*source),
         " wants one: write `a = a + b` to put it on the tape, or update under NoGrad");
  }
  if (to.has_repeats())
    fail(op, "elements of the ", to, " share memory, as those of an expanded view do: write to a clone");
  if (!source) return {};
  const Array& from = array_of(*source);
  if (!broadcasts_to(from.shape(), to.shape()))
    fail(op, "cannot write ", from, " into ", to, ": it does not broadcast");
  return from.may_overlap(to) && !from.is_same_view(to) ? detail::clone(from) : from;
}

namespace {

const Tensor& update(const char* name, MapOp op, const Tensor& target, const Operand& other) {
  const Array from = writable(name, target, Access::tensor(other));
  const Array& to = array_of(target);
  const DType dtype =
      with_scalars(info(op), from.defined() ? promote_types(to.dtype(), from.dtype()) : to.dtype(), {target, other});
  if (!is_floating(to.dtype()) && dtype != to.dtype())
    fail(name, "the result is ", dtype, ", which ", to, " cannot hold");
  map_into(to, op, 0, compute_type(dtype),
           {.arrays = {&to, from.defined() ? &from : nullptr}, .scalars = {0, Access::value(other)}});
  return target;
}

}  // namespace

// clang-format off
#define UNARY(name) Tensor name(const Tensor& x) { return elementwise(MapOp::name, {x}); }
UNARY(neg) UNARY(abs) UNARY(square) UNARY(sign) UNARY(floor) UNARY(ceil) UNARY(round)
UNARY(reciprocal) UNARY(sqrt) UNARY(rsqrt) UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log1p)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(erf)
UNARY(sigmoid) UNARY(softplus) UNARY(relu) UNARY(silu) UNARY(gelu) UNARY(gelu_tanh)
UNARY(isnan) UNARY(isinf) UNARY(isfinite) UNARY(logical_not)

#define BINARY(name) Tensor name(const Operand& a, const Operand& b) { return elementwise(MapOp::name, {a, b}); }
BINARY(add) BINARY(sub) BINARY(mul) BINARY(div) BINARY(pow) BINARY(atan2) BINARY(maximum) BINARY(minimum)
BINARY(eq) BINARY(ne) BINARY(lt) BINARY(le) BINARY(gt) BINARY(ge)
BINARY(logical_and) BINARY(logical_or) BINARY(logical_xor)
    // clang-format on

    Tensor leaky_relu(const Tensor& x, double negative_slope) {
  return elementwise(MapOp::leaky_relu, {x, negative_slope});
}

Tensor clamp(const Tensor& x, const Operand& min, const Operand& max) {
  return elementwise(MapOp::clamp, {x, min, max});
}

Tensor where(const Tensor& condition, const Operand& a, const Operand& b) {
  const Array& mask = array_of(condition, "where");
  if (mask.dtype() != DType::boolean) fail("where", "the condition must be boolean, but is ", mask);
  return elementwise(MapOp::where, {a, b, condition});
}

Tensor detail::logit_loss(const Tensor& logits, const Tensor& target) {
  return elementwise(MapOp::logit_loss, {logits, target});
}

Tensor detail::standardize(const Tensor& x, const Tensor& mean, const Tensor& gain) {
  return elementwise(MapOp::standardize, {x, mean, gain});
}

Tensor dropout(const Tensor& x, double p, bool training) {
  const Array& array = array_of(x, "dropout");
  require_probability("dropout", "p", p);
  if (!training || p == 0) return x;
  const Tensor mask = wrap(draw(RandomOp::keep, array.shape(), DType::boolean, array.device(), p, 0));
  return elementwise(MapOp::dropout, {x, mask, survivor_gain(p)});
}

const Tensor& Tensor::operator+=(const Operand& other) const& { return update("+=", MapOp::add, *this, other); }
const Tensor& Tensor::operator-=(const Operand& other) const& { return update("-=", MapOp::sub, *this, other); }
const Tensor& Tensor::operator*=(const Operand& other) const& { return update("*=", MapOp::mul, *this, other); }
const Tensor& Tensor::operator/=(const Operand& other) const& { return update("/=", MapOp::div, *this, other); }

const Tensor& Tensor::copy_(const Tensor& source) const& {
  const Array from = writable("copy_", *this, &source);
  // Watch hears of casts and not of writes, so it is shown the cast that this write makes.
  const bool narrows = is_floating(dtype()) && size_of(dtype()) < 4 && from.dtype() != dtype();
  if (narrows && observing() && !thread_state().in_op && !array_of(*this).storage()->is_weight)
    cast(wrap(from), dtype());
  copy_into(array_of(*this), transfer(from, device()));
  return *this;
}

const Tensor& Tensor::fill_(double value) const& {
  writable("fill_", *this, nullptr);
  require_storable("fill_", value, dtype());
  fill(array_of(*this), value);
  return *this;
}

}  // namespace mantissa
