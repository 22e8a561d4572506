// One group's update, with all its operands gathered.
#pragma once

#include "../tensor/call.h"
#include "first_order.h"

namespace mantissa::detail {

struct FusedUpdate {
  Call call;
  std::vector<const Array*> out = {};
  std::vector<const Array*> in = {};
  std::vector<Tensor> temporaries = {};  // the operands that nothing else keeps

  void run() const;
};

}  // namespace mantissa::detail
