#include "recipe_policy.h"

#include <algorithm>

#include "../../autograd/ops/round_to_format.h"
#include "../../tensor/kernels.h"

namespace mantissa::detail {
namespace {

/// Whether a code times its block's scale has at most the 8 significant bits of bf16.
bool is_exact_in_bf16(const amp::Quantization& how) {
  const Format& format = how.format;
  const int of_code = format.mantissa_bits + (format.exponent_bits > 0 ? 1 : 0);
  const bool is_power_of_two = format.block == BlockScale::none || format.scale.mantissa_bits == 0;
  // A tensor's scale comes off only after the sum, which must not overflow before that.
  if (format.tensor_scale && std::max(format.exponent_bits, format.scale.exponent_bits) > 5) return false;
  return format.exponent_bits < 8 && of_code + (is_power_of_two ? 0 : format.scale.mantissa_bits + 1) <= 8;
}

/// Whether an H100 can multiply such an operand as it is.
bool is_fp8_in_blocks(const Format& format) {
  return format.exponent_bits == 4 && format.mantissa_bits == 3 && format.specials == Specials::nan_only &&
         format.block != BlockScale::none && format.block_size == 128 && !format.tensor_scale &&
         (format.block_shape == BlockShape::run || format.block_shape == BlockShape::square);
}

Array by_own_function(const amp::Quantization& how, const Array& operand, std::int64_t axis) {
  const Array wide = convert(operand, DType::f32);
  const Tensor copy = wrap(wide.is_same_view(operand) ? clone(wide) : wide);
  const Scoped modes(thread_state(), {.grad_enabled = false, .notes_variables = true});
  const Tensor result = how.function(copy, wrap_axis("Recipe", axis, operand.rank()));
  if (!result.defined()) fail("Recipe", "a function returned no tensor for the operand ", wide);
  const Array& values = array_of(result);
  if (values.shape() != wide.shape() || !is_floating(values.dtype()) || values.device() != wide.device()) {
    fail("Recipe", "a function must keep its operand floating, and its shape and device, but it turned ", wide, " on ",
         wide.device(), " into ", values, " on ", values.device());
  }
  // A function that clamps would hide an overflow from the check that skips the step.
  const Array kept(wide.shape(), DType::f32, wide.device());
  map_into(kept, MapOp::mul, 0, DType::f32, {.arrays = {&operand}, .scalars = {0, 0}});
  map_into(kept, MapOp::add, 0, DType::f32, {.arrays = {&kept, &values}});
  return kept;
}

Quantized apply(const amp::Quantization& how, Array values, std::int64_t axis, RoundingPlan plan) {
  const bool transforms = plan.transforms;
  if (how.function) {
    if (std::exchange(plan.transforms, false))
      values = round_to_format(values, axis, {.format = {}, .transforms = true}).codes;
    values = by_own_function(how, values, axis);
  }
  if (how.format == Format() && !plan.transforms)
    return {.codes = convert(values, plan.dtype), .is_transformed = transforms};
  Quantized result = round_to_format(values, axis, plan);
  result.is_transformed = transforms;
  return result;
}

}  // namespace

RecipePolicy::RecipePolicy(amp::Recipe recipe, std::shared_ptr<const AutocastPolicy> autocast,
                           const std::vector<std::string>& keep_f32)
    : recipe_(std::move(recipe)),
      autocast_(std::move(autocast)),
      layers_(recipe_.layers, "Recipe"),
      except_(recipe_.except, "Recipe") {
  // Having a list, even an empty one, is what makes ops work out their places.
  const bool has_places = !keep_f32.empty() || !recipe_.layers.empty() || !recipe_.except.empty();
  if (has_places) keep = std::make_shared<KeepList>(keep_f32);
  if (recipe_.all_products && (operand(Role::input, 1).transforms || operand(Role::gradient, 1).transforms))
    fail("Recipe", "with all_products, only weight_gradient can have a transform, since only `linear` applies one");

  const std::array<Operand, 6> all = operands();
  for (const Operand& each : all) finfo(each.how->format);  // which checks it
  fits_bf16_ = std::ranges::all_of(all, [](const Operand& each) { return is_exact_in_bf16(*each.how); });
  has_tensor_scales_ = std::ranges::any_of(all, [](const Operand& each) { return each.how->format.tensor_scale; });
  fits_fp8_blocks_ = std::ranges::all_of(all, [](const Operand& each) { return is_fp8_in_blocks(each.how->format); });
  auto is_square = [](const Operand& each) { return each.how->format.block_shape == BlockShape::square; };
  for (std::size_t i = 0; i < all.size(); i += 2) fits_fp8_blocks_ &= !is_square(all[i]) || !is_square(all[i + 1]);
}

RecipePolicy::Operand RecipePolicy::operand(Role role, std::int64_t axis) const {
  const std::size_t in_operands[3][2] = {{5, 0}, {3, 1}, {4, 2}};
  return operands()[in_operands[static_cast<int>(role)][axis]];
}

std::array<RecipePolicy::Operand, 6> RecipePolicy::operands() const {
  auto in = [](const auto& product, const amp::Quantization& how) {
    return Operand{&how, product.transform == amp::Transform::hadamard};
  };
  const auto& y = recipe_.forward;
  const auto& dx = recipe_.input_gradient;
  const auto& dw = recipe_.weight_gradient;
  return {in(y, y.input),    in(y, y.weight),     in(dx, dx.gradient),
          in(dx, dx.weight), in(dw, dw.gradient), in(dw, dw.input)};
}

DType RecipePolicy::dtype_for(const OpInfo& op, DType widest) const {
  if (autocast_) return autocast_->dtype_for(op, widest);
  return op.cast == CastClass::allow ? compute_type(widest) : widest;
}

const Policy* RecipePolicy::at(std::string_view site) const {
  const bool is_named = layers_.has(site) || layers_.names.empty();
  return !except_.has(site) && is_named ? static_cast<const Policy*>(this) : autocast_.get();
}

bool RecipePolicy::is_like(const Policy& other) const {
  const auto* that = dynamic_cast<const RecipePolicy*>(&other);
  return that && that->recipe_ == recipe_ &&
         (autocast_ && that->autocast_ ? autocast_->is_like(*that->autocast_) : autocast_ == that->autocast_);
}

std::shared_ptr<Quantizer> RecipePolicy::quantizer(const Tensor* weight, DType dtype) const {
  if (dtype != (autocast_ ? autocast_->options().dtype : DType::f32) || !(weight || recipe_.all_products))
    return nullptr;
  has_rounded_.store(true, std::memory_order_relaxed);
  return {shared_from_this(), const_cast<RecipePolicy*>(this)};
}

// The operands are kept in the narrowest form that the device can multiply, and that loses nothing.
Quantized RecipePolicy::quantize(Role role, const Array& values, std::int64_t axis, const Extras& /*extras*/) {
  const Backend& device = backend(values.device());
  const DType dtype = fits_fp8_blocks_ && device.has(Feature::fp8_blocks) ? DType::f8e4m3
                      : fits_bf16_ && device.has(Feature::bf16)           ? DType::bf16
                                                                          : DType::f32;
  const auto [how, transforms] = operand(role, axis);
  const bool has_step = has_tensor_scales_ && dtype == DType::bf16;
  return apply(*how, values, axis, {how->format, how->rounding, dtype, has_step, transforms, role});
}

bool RecipePolicy::serves_both_products(Role role) const {
  const Operand down = operand(role, 0), across = operand(role, 1);
  const Format& format = down.how->format;
  const bool has_no_axis = format.block == BlockScale::none || format.block_shape == BlockShape::square ||
                           format.block_shape == BlockShape::tensor;
  return has_no_axis && *down.how == *across.how && !down.transforms && !across.transforms;
}

Array RecipePolicy::round(Role role, const Array& values, std::int64_t axis) {
  const amp::Quantization& how = *operand(role, 1).how;
  return apply(how, values, axis, {how.format, how.rounding, values.dtype(), false, false, role}).codes;
}

std::string RecipePolicy::describe() const {
  auto of = [&](Role role) {
    auto one = [&](std::int64_t axis) {
      const auto [how, transforms] = operand(role, axis);
      const std::string format = how->function && how->format == Format() ? "a function" : to_string(how->format);
      return transforms ? format + " after Hadamard" : format;
    };
    return one(0) == one(1) ? one(0) : one(1) + " and " + one(0);
  };
  std::string result =
      text("weights ", of(Role::weight), ", activations ", of(Role::input), ", gradients ", of(Role::gradient));
  if (!recipe_.layers.empty()) result += ", in " + listed(recipe_.layers);
  if (!recipe_.except.empty()) result += ", except in " + listed(recipe_.except);
  return result;
}

void RecipePolicy::warn_of_unused(const char* op) const {
  for (const KeepList* list : {&layers_, &except_}) {
    for (std::size_t i = 0; i < list->names.size(); ++i) {
      if (!list->used[i])
        warn(text(op, ": no op of the first step is in \"", list->names[i], "\", which the recipe names"));
    }
  }
  if (!has_rounded_ && (!recipe_.all_products || !recipe_.layers.empty())) {
    warn(text(op, ": no product of the first step followed the recipe",
              recipe_.all_products ? "" : ". It covers `linear`, and not `matmul`"));
  }
}

bool RecipePolicy::wants_loss_scale() const {
  return std::ranges::any_of(std::array{0, 1}, [&](int axis) {
    const amp::Quantization& how = *operand(Role::gradient, axis).how;
    const Format& format = how.format;
    return format.exponent_bits > 0 && format.exponent_bits < 8 && format.block == BlockScale::none &&
           !format.saturate && format.specials != Specials::none && how.rounding != Rounding::toward_zero;
  });
}

double RecipePolicy::coarsest_epsilon() const {
  double epsilon = autocast_ ? finfo(autocast_->options().dtype).eps : 0;
  for (const Operand& each : operands()) epsilon = std::max(epsilon, finfo(each.how->format).eps);
  return epsilon;
}

}  // namespace mantissa::detail
