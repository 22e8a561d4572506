// Attention: chooses between the fused kernels and the general path, and puts the operands in the form that the fused
// kernels read. The choice depends only on the dtype, the sizes and the GPU, so that alignment never changes a bit.
#include <numbers>
#include <optional>

#include "../tensor/kernels.h"
#include "../tensor/philox.h"
#include "attention.cuh"

namespace mantissa::detail::cuda {
namespace attention {
namespace {

bool is_fused(const Context& gpu, const Array& q, const Array& v) {
  // The kernels count rows in 32 bits, and have a block for each head and each run of rows.
  const int64_t length = std::max(q.shape()[-2], v.shape()[-2]);
  return tensor_core::is_available(gpu) && kind::Attention::suits_tensor_cores(q, v) && length < 1 << 29 &&
         kind::Attention::heads_of(q) <= INT32_MAX / ceil_div<int64_t>(length, 64);
}

/// Where the elements of an array's first `count` axes lie.
Layout outer_layout(const Array& x, std::size_t count) {
  return Layout(x.view(leading(x.shape(), count), leading(x.strides(), count)));
}

/// The array as the kernels address it, if they can: with one stride for the batches, and whole vectors in each row.
std::optional<Heads> in_place(const Array& x) {
  const std::size_t rank = x.rank();
  auto stride = [&](std::size_t axis) { return axis < rank && x.shape()[axis] > 1 ? x.strides()[axis] : 0; };
  const Layout batches = outer_layout(x, rank > 3 ? rank - 3 : 0);
  const Heads heads{x.data(), batches.sizes[0] > 1 ? batches.step() : 0, stride(rank - 3), stride(rank - 2),
                    x.dtype() == DType::f32};
  const int64_t strides = (heads.batch_stride | heads.head_stride | heads.row_stride) * size_of(x.dtype());
  const bool is_aligned = (reinterpret_cast<std::uintptr_t>(heads.data) | strides) % 16 == 0;
  if (batches.rank > 1 || stride(rank - 1) != 1 || x.shape()[-1] % 8 != 0 || !is_aligned) return {};
  return heads;
}

int padded_width(const Array& x) { return static_cast<int>(round_up<int64_t>(x.shape()[-1], 8)); }

/// The operands of one call. One that the kernels cannot address gets a dense stand-in, whose rows are padded.
class StandIns {
 public:
  explicit StandIns(DType dtype) : dtype_(dtype) {}

  Heads input(const Array& x) {
    if (const auto heads = in_place(x)) return *heads;
    const Array& copy = inputs_.emplace_back(padded_like(x, dtype_));
    if (copy.shape() != x.shape()) fill(copy, 0);
    copy_into(without_padding(copy, x), x);
    return in_place(copy).value();
  }

  Heads result(const Array& x) {
    const DType written = x.dtype() == dtype_ ? dtype_ : DType::f32;
    if (const auto heads = in_place(x); heads && x.dtype() == written) return *heads;
    return in_place(results_.emplace_back(&x, padded_like(x, written)).second).value();
  }

  void copy_results_back() const {
    for (const auto& [result, stand_in] : results_) copy_into(*result, without_padding(stand_in, *result));
  }

 private:
  static Array padded_like(const Array& x, DType dtype) {
    return {with_size(x.shape(), x.rank() - 1, padded_width(x)), dtype, x.device()};
  }
  static Array without_padding(const Array& padded, const Array& x) {
    return padded.sliced(x.rank() - 1, 0, x.shape()[-1]);
  }

  DType dtype_;
  std::vector<Array> inputs_;
  std::vector<std::pair<const Array*, Array>> results_;
};

/// All of a problem but its arrays of heads.
Problem describe(const kind::Attention& op, const Call& call) {
  const Array& q = *call.in[op.q];
  const Array& v = *call.in[op.v];
  const int64_t all_heads = op.heads_of(q);
  Problem p{};
  p.is_f16 = q.dtype() == DType::f16;
  p.heads = q.rank() > 2 ? static_cast<int>(q.shape()[-3]) : 1;
  p.batches = static_cast<int>(all_heads / p.heads);
  p.group = static_cast<int>(all_heads / op.heads_of(v));
  p.queries = static_cast<int>(q.shape()[-2]);
  p.keys = static_cast<int>(v.shape()[-2]);
  p.depth = padded_width(q);
  p.width = padded_width(v);
  p.reach = op.causal ? static_cast<int>(op.shift) : p.keys;

  const Array* mask = call.in[op.mask];
  p.adds_mask = mask && is_floating(mask->dtype());
  const bool is_moderate = !p.adds_mask && op.scale > 0x1p-60 && op.scale < 0x1p60;
  p.scale = static_cast<float>(op.scale);
  p.prescale = is_moderate ? 1 : p.scale;
  p.scale2 = static_cast<float>((is_moderate ? op.scale : 1) * std::numbers::log2e);

  if (mask) {
    p.masks = outer_layout(*mask, mask->rank() - 2);
    p.mask_query_stride = mask->strides()[-2];
    p.mask_key_stride = mask->strides()[-1];
  }
  p.generator = data_if<std::uint64_t>(call.in[op.generator]);
  p.dropout = op.dropout;
  p.gain = static_cast<float>(survivor_gain(op.dropout));
  return p;
}

void run_fused(Context& gpu, const kind::Attention& op, const Call& call) {
  Problem p = describe(op, call);
  StandIns operands(call.in[op.q]->dtype());
  p.q = operands.input(*call.in[op.q]);
  p.k = operands.input(*call.in[op.k]);
  p.v = operands.input(*call.in[op.v]);
  if (call.in[op.grad]) {
    p.dy = operands.input(*call.in[op.grad]);
    p.y = operands.input(*call.in[op.saved_y]);
    p.statistics = call.in[op.saved_statistics]->data<Statistics>();
    p.dq = operands.result(*call.out[op.dq]);
    p.dk = operands.result(*call.out[op.dk]);
    p.dv = operands.result(*call.out[op.dv]);
    p.summed = static_cast<int>(op.heads_of(*call.out[op.dq]) / op.heads_of(*call.out[op.dk]));
    fused_backward(gpu, p);
  } else {
    p.y = operands.result(*call.out[op.y]);
    p.statistics = data_if<Statistics>(call.out[op.statistics]);
    fused_forward(gpu, p);
  }
  operands.copy_results_back();
}

}  // namespace
}  // namespace attention

void run(Context& gpu, const kind::Attention& op, const Call& call) {
  if (attention::is_fused(gpu, *call.in[op.q], *call.in[op.v])) return attention::run_fused(gpu, op, call);
  attention::run_in_blocks(gpu, op, call);
}

}  // namespace mantissa::detail::cuda
