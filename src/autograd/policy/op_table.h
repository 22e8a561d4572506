// The ops that are not elementwise, each with its class. tensor/elementwise.h has the others. Ops that only move values
// have no class.
#pragma once

#include "policy.h"

// clang-format off
#define MANTISSA_OPS(ROW)                       \
  /*  name           autocast reduces widens */ \
  ROW(matmul,        allow,   false,  false)    \
  ROW(linear,        allow,   false,  false)    \
  ROW(conv2d,        allow,   false,  false)    \
  ROW(conv1d,        allow,   false,  false)    \
  ROW(conv_transpose2d, allow, false, false)    \
  ROW(attention,     allow,   false,  false)    \
  ROW(layer_norm,    deny,    false,  false)    \
  ROW(rms_norm,      deny,    false,  false)    \
  ROW(group_norm,    deny,    false,  false)    \
  ROW(batch_norm,    other,   false,  false)    \
  ROW(max_pool2d,    other,   false,  false)    \
  ROW(avg_pool2d,    other,   false,  false)    \
  ROW(adaptive_avg_pool2d, other, false, false) \
  ROW(interpolate,   other,   false,  false)    \
  ROW(rotary,        other,   false,  false)    \
  ROW(prod,          deny,    true,   false)    \
  ROW(cumprod,       deny,    true,   false)    \
  ROW(log_sigmoid,   deny,    false,  false)    \
  ROW(sum,           deny,    true,   true)     \
  ROW(mean,          deny,    true,   true)     \
  ROW(var,           deny,    true,   false)    \
  ROW(norm,          deny,    true,   false)    \
  ROW(cumsum,        deny,    true,   true)     \
  ROW(logsumexp,     deny,    true,   false)    \
  ROW(softmax,       deny,    false,  true)     \
  ROW(log_softmax,   deny,    false,  true)     \
  ROW(mse_loss,      deny,    true,   false)    \
  ROW(l1_loss,       deny,    true,   false)    \
  ROW(huber_loss,    deny,    true,   false)    \
  ROW(kl_div,        deny,    true,   false)    \
  ROW(cross_entropy, deny,    true,   true)     \
  ROW(binary_cross_entropy_with_logits, deny, true,   false) \
  ROW(max,           other,   false,  false)    \
  ROW(min,           other,   false,  false)    \
  ROW(topk,          other,   false,  false)    \
  ROW(concat,        other,   false,  false)    \
  ROW(stack,         other,   false,  false)    \
  ROW(scatter_add,   other,   false,  false)
// clang-format on

namespace mantissa::detail::op {
#define ROW(name, cast, reduces, widens) inline constexpr OpInfo name{#name, CastClass::cast, reduces, widens};
MANTISSA_OPS(ROW)
#undef ROW
}  // namespace mantissa::detail::op
