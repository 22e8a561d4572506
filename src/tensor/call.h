// The boundary between ops and back ends. Every kernel is a Call: plain data that says what to compute on what.
#pragma once

#include <variant>

#include "kinds/attention.h"
#include "kinds/batch_norm.h"
#include "kinds/collective.h"
#include "kinds/convolve.h"
#include "kinds/cross_entropy.h"
#include "kinds/cumsum.h"
#include "kinds/index.h"
#include "kinds/map.h"
#include "kinds/matmul.h"
#include "kinds/normalize.h"
#include "kinds/order.h"
#include "kinds/pool.h"
#include "kinds/quantize.h"
#include "kinds/random.h"
#include "kinds/reduce.h"
#include "kinds/require.h"
#include "kinds/rescale.h"
#include "kinds/round.h"
#include "kinds/routine.h"
#include "kinds/softmax.h"
#include "kinds/update.h"

namespace mantissa::detail {

/// Every kind of kernel. A back end visits this, so one that lacks a kind does not compile.
using Kind =
    std::variant<kind::Map, kind::Reduce, kind::Matmul, kind::Convolve, kind::ChannelSums, kind::Pool, kind::BatchNorm,
                 kind::BatchNormBackward, kind::Normalize, kind::NormalizeBackward, kind::Attention, kind::Softmax,
                 kind::SoftmaxBackward, kind::CrossEntropy, kind::CrossEntropyBackward, kind::Cumsum, kind::Order,
                 kind::Gather, kind::Scatter, kind::ScatterAdd, kind::Random, kind::Update, kind::Rescale,
                 kind::Quantize, kind::UpdateScales, kind::Round, kind::Require, kind::Routine, kind::Collective>;

struct Call {
  const char* name = "";       // the user's op, for errors that only the kernel can find
  Kind kind = {};              // which kernel to run, with its parameters
  DType compute = DType::f32;  // f32, f64 or i64: operands are widened to it, and results rounded once from it
  Operands out = {};
  Operands in = {};

  /// In a compiled step, the next call that runs in the same pass over memory.
  const Call* then = nullptr;

  /// Its parameters if it is of kind K, or else null.
  template <class K>
  [[gnu::always_inline, gnu::flatten]] const K* as() const {
    return std::get_if<K>(&kind);
  }
};

/// Runs a call on the device of its operands. Every op of the library ends here.
void launch(const Call& call);

}  // namespace mantissa::detail
