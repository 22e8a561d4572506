// Training by a recipe. The operands of products are rounded as it says, and all else is left to the mode below it.
#pragma once

#include <array>

#include "../../autograd/policy/quantizer.h"
#include "../policies.h"
#include "../recipe.h"

namespace mantissa::detail {

/// It has no state, so it is its own plan for every product.
class RecipePolicy final : public Policy, public Quantizer {
 public:
  /// Checks the recipe. With no `autocast`, the mode below is fp32.
  RecipePolicy(amp::Recipe recipe, std::shared_ptr<const AutocastPolicy> autocast,
               const std::vector<std::string>& keep_f32);

  DType dtype_for(const OpInfo& op, DType widest) const override;
  const Policy* at(std::string_view site) const override;
  bool is_like(const Policy& other) const override;
  std::shared_ptr<Quantizer> quantizer(const Tensor* weight, DType dtype) const override;

  Quantized quantize(Role role, const Array& values, std::int64_t axis, const Extras& extras) override;
  bool serves_both_products(Role role) const override;
  Array round(Role role, const Array& values, std::int64_t axis) override;

  const AutocastPolicy* autocast() const { return autocast_.get(); }
  std::string describe() const;
  /// After a step, warns of names that no op has matched, and if the recipe has rounded nothing.
  void warn_of_unused(const char* op) const;

  /// Whether gradients have little range, and show their overflow, so that a loss scale helps and can be found.
  bool wants_loss_scale() const;
  /// The spacing at 1 of the coarsest format.
  double coarsest_epsilon() const;

 private:
  struct Operand {
    const amp::Quantization* how;
    bool transforms;
  };
  /// A matrix of a linear layer, in the product that sums over `axis`.
  Operand operand(Role role, std::int64_t axis) const;
  std::array<Operand, 6> operands() const;

  amp::Recipe recipe_;
  std::shared_ptr<const AutocastPolicy> autocast_;
  KeepList layers_, except_;
  bool fits_bf16_ = false, fits_fp8_blocks_ = false, has_tensor_scales_ = false;
  mutable std::atomic<bool> has_rounded_ = false;
};

/// The recipe of a mode such as "nvfp4" or "e5m2", if `name` is one.
std::optional<amp::Recipe> recipe_named(const std::string& name);

amp::Recipe for_all_products(const amp::Simulation& formats);

}  // namespace mantissa::detail
