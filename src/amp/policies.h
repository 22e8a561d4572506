// The policies behind the scopes.
#pragma once

#include "../autograd/op_scope.h"
#include "autocast.h"

namespace mantissa::detail {

class AutocastPolicy final : public Policy {
 public:
  /// Checks the options.
  explicit AutocastPolicy(amp::AutocastOptions options);
  DType dtype_for(const OpInfo& op, DType widest) const override;
  const amp::AutocastOptions& options() const { return options_; }

 private:
  amp::AutocastOptions options_;
};

class Fp64Policy final : public Policy {
 public:
  DType dtype_for(const OpInfo& /*op*/, DType /*widest*/) const override { return DType::f64; }
};

struct AutocastAccess {
  static amp::AutocastState make(std::shared_ptr<const Policy> policy, std::optional<DType> default_dtype = {}) {
    amp::AutocastState state;
    state.policy_ = std::move(policy);
    state.default_dtype_ = default_dtype;
    return state;
  }
  static amp::AutocastState fp64() { return make(std::make_shared<Fp64Policy>(), DType::f64); }

  static void install(const amp::AutocastState& state) {
    thread_state().policy = state.policy_.get();
    thread_state().default_dtype = state.default_dtype_;
  }
};

}  // namespace mantissa::detail
