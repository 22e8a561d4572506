#pragma once

#include <typeinfo>

#include "module.h"

namespace mantissa::detail {

/// Copies a module whose type is known only at run time.
struct Copier {
  const std::type_info* type;
  std::shared_ptr<nn::Module> (*copy)(const nn::Module&);

  template <class M>
  static Copier of() {
    return {&typeid(M), [](const nn::Module& m) -> std::shared_ptr<nn::Module> {
              return std::make_shared<M>(static_cast<const M&>(m));
            }};
  }
};

/// The first copier is for the type that the caller has.
std::shared_ptr<nn::Module> deep_copy(const nn::Module& module, std::vector<Copier> copiers);

}  // namespace mantissa::detail

namespace mantissa::nn {

/// A module like this one that shares no tensor with it. Ties, pins and frozen parameters carry over, and gradients do
/// not. C++ cannot copy an object whose type it is not told, so name the types of your own that a `Sequential` in the
/// model holds: `nn::deep_copy<Block>(model)`. Modules must hold those inside them by value, and not by reference.
template <class... Inside, std::derived_from<Module> M>
M deep_copy(const M& module) {
  return static_cast<const M&>(*detail::deep_copy(module, {detail::Copier::of<M>(), detail::Copier::of<Inside>()...}));
}

}  // namespace mantissa::nn
