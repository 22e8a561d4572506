// The recipes that have a name.
#include <cstdio>

#include "recipe_policy.h"

namespace mantissa {

using amp::Recipe;

Recipe Recipe::of(const Simulation& formats) {
  const auto& [weights, activations, gradients] = formats;
  return {{activations, weights}, {gradients, weights}, {gradients, activations}};
}

Recipe detail::for_all_products(const amp::Simulation& formats) {
  Recipe recipe = Recipe::of(formats);
  recipe.all_products = true;
  return recipe;
}

std::optional<Recipe> detail::recipe_named(const std::string& name) {
  // Square blocks give forward and backward the very same weights.
  if (name == "fp8-block")
    return Recipe::of({{Format::fp8_block(BlockShape::square)}, {Format::fp8_block()}, {Format::fp8_block()}});
  // In 4 bits, most of a gradient would round to zero if it were rounded to nearest.
  if (name == "nvfp4") {
    Recipe recipe =
        Recipe::of({{Format::nvfp4(BlockShape::square)}, {Format::nvfp4()}, {Format::nvfp4(), Rounding::stochastic}});
    recipe.weight_gradient.transform = amp::Transform::hadamard;
    return recipe;
  }
  if (name == "mxfp4")
    return for_all_products(
        {{Format::mxfp4()}, {Format::mxfp4()}, {Format::mxfp4(BlockScale::round_up), Rounding::stochastic}});

  Format format;
  if (name == "mxfp8" || name == "mxfp8-round-up") {
    format = Format::mxfp8(name == "mxfp8" ? BlockScale::floor : BlockScale::round_up);
  } else if (std::sscanf(name.c_str(), "e%2dm%2d", &format.exponent_bits, &format.mantissa_bits) != 2 ||
             name != to_string(format)) {
    return {};
  }
  return for_all_products({{format}, {format}, {format}});
}

Recipe Recipe::named(const std::string& mode) {
  std::optional<Recipe> recipe = detail::recipe_named(mode);
  if (!recipe) {
    detail::fail("Recipe::named", "no recipe is named \"", mode,
                 "\". The names are fp8-block, nvfp4, mxfp8, mxfp8-round-up, mxfp4, and eXmY");
  }
  return *recipe;
}

}  // namespace mantissa
