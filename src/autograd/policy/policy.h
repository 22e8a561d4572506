// Precision is a policy: an object that each op asks for its dtype. Autocast is one, and so are TF32, a simulated
// format, and fp64 mode. The ops themselves know of none of them.
#pragma once

#include "../../tensor/kinds/kind.h"
#include "../../tensor/thread_state.h"
#include "../tensor.h"

namespace mantissa::detail {

class Quantizer;

/// What a policy is told of an op. op_table.h has one for each.
struct OpInfo {
  const char* name;
  CastClass cast;        // allow: it is safe and fast in 16 bits; deny: it needs f32; other: it follows its inputs
  bool reduces = false;  // it is a loss or a reduction
  bool widens = false;   // its kernel can read 16-bit inputs, so their cast to f32 need copy nothing
};

class Policy : public std::enable_shared_from_this<Policy> {
 public:
  virtual ~Policy() = default;
  /// The dtype for an op whose floating inputs promote to `widest`.
  virtual DType dtype_for(const OpInfo& op, DType widest) const = 0;
  /// How to multiply f32 matrices.
  virtual ProductOp f32_products() const { return ProductOp::exact; }
  /// How to round the operands of a product to FP8 or a simulated format, or null to leave them. Only a linear layer
  /// has a `weight`.
  virtual std::shared_ptr<Quantizer> quantizer(const Tensor* /*weight*/, DType /*dtype*/) const { return nullptr; }
  /// The policy for one place in the model, which may be none. It is asked only if there is a `keep`.
  virtual const Policy* at(std::string_view /*site*/) const { return this; }
  /// Whether it decides everything as `other` does, so that what was compiled under one serves the other.
  virtual bool is_like(const Policy& other) const = 0;

  std::shared_ptr<const struct KeepList> keep;  // the places in the model that stay in f32, if any
};

/// This thread's policy, to keep for later.
inline std::shared_ptr<const Policy> current_policy() {
  const Policy* policy = thread_state().policy;
  return policy ? policy->shared_from_this() : nullptr;
}

}  // namespace mantissa::detail
