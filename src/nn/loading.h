#pragma once

#include "module.h"

namespace mantissa::detail {
/// Calls `make` with initialisation switched off, and hands the tensors of `state` to the module that it returns.
void build_from(StateDict& state, const std::function<nn::Module&()>& make);
}  // namespace mantissa::detail

namespace mantissa::nn {

/// The module that `make` returns, with the values of `state`, which must have all its keys. The built-in layers and
/// `nn::init` draw nothing meanwhile. Parameters take the dtypes that they have in `state`, and if nothing else holds
/// those tensors, their very memory: `nn::from_state_dict(io::load(path), [] { return Net(); })`.
template <class Make>
auto from_state_dict(StateDict state, Make make) {
  std::unique_ptr<decltype(make())> module;
  detail::build_from(state, [&]() -> Module& { return *(module = std::make_unique<decltype(make())>(make())); });
  return std::move(*module);
}

}  // namespace mantissa::nn
