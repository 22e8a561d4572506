// Elementwise ops. One kernel loads a pack of each operand, and then branches to the formula, the same way in all
// threads.
#include "../tensor/elementwise.h"
#include "number.cuh"
#include "pack.cuh"

namespace mantissa::detail::cuda {
namespace {

template <class S>
struct Map {
  int formula;  // 4 * op + variant
  int64_t count;
  Layout out;
  Layout in[slot_count];  // those with no data are the constants
  S constants[slot_count];
  bool single[slot_count];  // the input has one element
};

template <class F, int variant, int variants, bool real, class S>
__device__ __forceinline__ void apply(Pack<S>& out, const Pack<S> (&in)[slot_count]) {
  if constexpr (variant < variants && (!std::is_integral_v<S> || (variant == 0 && !real))) {
    using N = Num<S>;
#pragma unroll
    for (int i = 0; i < Pack<S>::size; ++i) {
      const formula::Args<N> args{N::of(in[0].at[i]), N::of(in[1].at[i]), N::of(in[2].at[i]), N::of(in[3].at[i]),
                                  N::of(in[4].at[i])};
      out.at[i] = formula::evaluate<F, variant>(args).v;
    }
  }
}

template <MapOp op>
constexpr int variants_of = info(op).variants;

template <class S>
__global__ void __launch_bounds__(full_block, 2) map(MANTISSA_ARGUMENT Map<S> m) {
  for (int64_t start = first_item() * Pack<S>::size; start < m.count; start += item_stride() * Pack<S>::size) {
    Pack<S> in[slot_count];
#pragma unroll
    for (int s = 0; s < slot_count; ++s) {
      if (m.in[s].data && !m.single[s]) {
        in[s] = load_pack<S>(m.in[s], start, m.count);
      } else {
        in[s] = splat(m.in[s].data ? load<S>(m.in[s], 0) : m.constants[s]);
      }
    }
    Pack<S> out = in[0];
    switch (m.formula) {
#define VARIANT(name, F, yields, variant)                                                          \
  case 4 * static_cast<int>(MapOp::name) + variant:                                                \
    apply<formula::F, variant, variants_of<MapOp::name>, Yields::yields == Yields::real>(out, in); \
    break;
#define ROW(name, F, inputs, yields, ...) \
  VARIANT(name, F, yields, 0) VARIANT(name, F, yields, 1) VARIANT(name, F, yields, 2) VARIANT(name, F, yields, 3)
      MANTISSA_ELEMENTWISE(ROW)  // NOLINT(bugprone-branch-clone)
    }
    store_pack(m.out, start, m.count, out);
  }
}

template <class S>
void launch_map(Context& gpu, const Call& call) {
  const Array& out = *call.out[0];
  Map<S> m{4 * call.op + call.variant, out.numel(), Layout(out), {}, {}, {}};
  for (int s = 0; s < slot_count; ++s) {
    if (!(map_table[call.op].slots[call.variant] >> s & 1)) continue;
    if (call.in[s]) {
      m.in[s] = Layout(*call.in[s], out.shape());
      m.single[s] = call.in[s]->numel() == 1;
    } else {
      m.constants[s] = cast_number<S>(call.scalars[s]);
    }
  }
  launch_threads(gpu, map<S>, ceil_div<int64_t>(m.count, Pack<S>::size), m);
}

struct Requirement {
  const std::uint8_t* condition;
  const double* value;
  const char* message;
  Reporter reporter;
};

__global__ void require(MANTISSA_ARGUMENT Requirement r) {
  if (first_item() != 0 || *r.condition != 0) return;
  report(r.reporter, {1, r.value != nullptr, nullptr, r.message, 0, 0, r.value ? *r.value : 0});
}

}  // namespace

void run_map(Context& gpu, const Call& call) {
  with_compute_type(call.compute, [&](auto type) { launch_map<decltype(type)>(gpu, call); });
}

void run_require(Context& gpu, const Call& call) {
  const double* value = call.in[1] ? call.in[1]->data<double>() : nullptr;
  launch_threads(gpu, require, 1,
                 Requirement{call.in[0]->data<std::uint8_t>(), value, call.message, gpu.reporter(call.name)});
}

}  // namespace mantissa::detail::cuda
