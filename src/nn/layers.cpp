#include "layers.h"

#include <cmath>

#include "../autograd/creation.h"
#include "../tensor/message.h"
#include "init.h"
#include "module_state.h"

namespace mantissa::nn {

using namespace detail;

Linear::Linear(std::int64_t in_features, std::int64_t out_features, const LinearOptions& options) {
  if (in_features < 0 || out_features < 0) {
    fail("Linear", "sizes must not be negative, but are ", in_features, " and ", out_features);
  }
  const double bound = in_features > 0 ? 1 / std::sqrt(static_cast<double>(in_features)) : 0;
  weight_ = register_parameter("weight", init::uniform_(zeros({out_features, in_features}), -bound, bound));
  if (options.bias) bias_ = register_parameter("bias", init::uniform_(zeros({out_features}), -bound, bound));
}

std::size_t Sequential::size() const { return ModuleAccess::state(*this).children.size(); }

Module& Sequential::operator[](std::size_t index) const {
  if (index >= size()) fail("Sequential", "the index ", index, " is out of range for ", size(), " modules");
  return *ModuleAccess::state(*this).children[index].second;
}

Tensor Sequential::forward(const Tensor& x) {
  Tensor y = x;
  for (const auto& [name, layer] : ModuleAccess::state(*this).children) y = (*layer)(y);
  return y;
}

}  // namespace mantissa::nn
