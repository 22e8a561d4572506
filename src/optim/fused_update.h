// One group's update, with all its operands gathered.
#pragma once

#include "../tensor/backend.h"
#include "first_order.h"

namespace mantissa::detail {

/// A group's rule, as the update kernel takes it.
struct FusedRule {
  kind::Update update;
  std::array<const char*, 3> state;  // the names of the two moments and of the step count, where it has them
  optim::Moments moments = optim::Moments::f32;
};

struct FusedUpdate {
  Call call;
  std::vector<const Array*> out = {};
  std::vector<const Array*> in = {};
  std::vector<Tensor> temporaries = {};  // the operands that nothing else keeps

  void run() const;
};

}  // namespace mantissa::detail
