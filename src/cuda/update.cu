// The optimizers' update, for many parameters in one launch. Whether it applies is read on the device. In its one pass
// it also unscales and clips the gradients, and writes the weights' 16-bit copies.
#include <algorithm>

#include "batch.cuh"
#include "moments.cuh"

namespace mantissa::detail::cuda {
namespace {

/// Adam's coefficients take two powers in double, and depend on a count that has to go up once. So a kernel of its own
/// works them out, with a thread for each parameter.
struct StepCounts {
  UpdateSettings settings;
  bool decoupled;
  const double* rate;
  const std::uint8_t* apply;
  AdamRule* rules;
  int count = 0;
  double* steps[480] = {};
};

__global__ void count_steps(MANTISSA_ARGUMENT StepCounts c) {
  const int64_t p = first_item();
  if (p < c.count && !(c.apply && *c.apply == 0))
    c.rules[p] = AdamRule(c.settings, *c.rate, ++*c.steps[p], c.decoupled);
}

/// The arrays of one parameter, in few bytes. The moments are in the compute type, unless the kernel is one for
/// `NarrowMoments`.
struct Parameter {
  char *weights, *remainders, *gradients, *casts, *first_moments, *second_moments;
  float* moment_scales;
  int number;
  DType weight_dtype, remainder_dtype, gradient_dtype, cast_dtype;
  Remainder kind;

  __host__ __device__ Flat weight() const { return {weights, weight_dtype}; }
  __host__ __device__ Flat remainder() const { return {remainders, remainder_dtype}; }
  __host__ __device__ Flat gradient() const { return {gradients, gradient_dtype}; }
  __host__ __device__ Flat cast() const { return {casts, cast_dtype}; }
  __host__ __device__ bool has_stored_remainder() const {
    return kind == Remainder::master || kind == Remainder::compensation;
  }
};

struct Update {
  UpdateOp op;
  UpdateSettings settings;
  const double *rate, *unscale, *clip;
  const std::uint8_t* apply;
  const AdamRule* rules;
  Batch<Parameter, 42> batch;
};

/// A remainder counts only while it still rounds to its weight. Where it does not, someone has written the weight.
template <class Access>
__device__ __forceinline__ void add_remainder(const Parameter& p, Floats precise, Floats& w) {
#pragma unroll
  for (int i = 0; i < Floats::size; ++i)
    precise.at[i] = p.kind == Remainder::master ? precise.at[i] : w.at[i] + precise.at[i];
  Floats rounded = precise;
  Access::round(rounded, p.weight_dtype);
#pragma unroll
  for (int i = 0; i < Floats::size; ++i) w.at[i] = rounded.at[i] == w.at[i] ? precise.at[i] : w.at[i];
}

template <class Access>
__device__ __forceinline__ void keep_remainder(const Parameter& p, int64_t start, int64_t end, Floats& w) {
  using N = Num<float>;
  Floats other = w;
  if (p.kind == Remainder::random_key) {
    random_fractions(*reinterpret_cast<const std::uint64_t*>(p.remainders), start / 8, other.at);
    const FloatFormat format = format_of(p.weight_dtype);
#pragma unroll
    for (int i = 0; i < Floats::size; ++i) w.at[i] = round_stochastically(N::of(w.at[i]), N::of(other.at[i]), format).v;
    return;
  }
  if (p.kind == Remainder::compensation) {
    Access::round(other, p.weight_dtype);
#pragma unroll
    for (int i = 0; i < Floats::size; ++i) other.at[i] = compensation(N::of(w.at[i]), N::of(other.at[i])).v;
  }
  Access::store(p.remainder(), start, end, other);
}

/// Updates the pack from `start` on. With no rule, it only scales the gradient. Narrow moments come and go in `narrow`.
template <class Access, class Rule, class S = typename Access::Number>
__device__ __forceinline__ void update_pack(const Rule& rule, const Parameter& p, int64_t start, int64_t end, S unscale,
                                            S clip, Pack<S>* narrow) {
  using N = Num<S>;
  constexpr bool updates = !std::is_null_pointer_v<Rule>;
  const Flat firsts{narrow ? nullptr : p.first_moments, dtype_of<S>};
  const Flat seconds{narrow ? nullptr : p.second_moments, dtype_of<S>};
  using Fetched = decltype(Access::fetch(firsts, 0, 0));
  auto fetch = [&](const Flat& array, bool is_read) { return is_read ? Access::fetch(array, start, end) : Fetched{}; };
  const Fetched fetched[] = {fetch(p.gradient(), true), fetch(p.weight(), updates),
                             fetch(firsts, updates && firsts.data), fetch(seconds, updates && seconds.data),
                             fetch(p.remainder(), updates && p.has_stored_remainder())};

  Pack<S> g = Access::widen(fetched[0], p.gradient_dtype);
  scale_pack<Access>(g, unscale, p.gradient_dtype);
  scale_pack<Access>(g, clip, p.gradient_dtype);
  if (unscale != 1 || clip != 1) Access::store(p.gradient(), start, end, g);
  if constexpr (updates) {
    Pack<S> w = Access::widen(fetched[1], p.weight_dtype);
    Pack<S> first = narrow ? narrow[0] : Access::widen(fetched[2], firsts.dtype);
    Pack<S> second = narrow ? narrow[1] : Access::widen(fetched[3], seconds.dtype);
    if constexpr (std::is_same_v<S, float>) {
      if (p.has_stored_remainder()) add_remainder<Access>(p, Access::widen(fetched[4], p.remainder_dtype), w);
    }
#pragma unroll
    for (int i = 0; i < Pack<S>::size; ++i) {
      N state[3] = {N::of(w.at[i]), N::of(first.at[i]), N::of(second.at[i])};
      rule.apply(state[0], N::of(g.at[i]), state[1], state[2]);
      w.at[i] = state[0].v;
      first.at[i] = state[1].v;
      second.at[i] = state[2].v;
    }
    if (firsts.data) Access::store(firsts, start, end, first);
    if (seconds.data) Access::store(seconds, start, end, second);
    if (narrow) narrow[0] = first, narrow[1] = second;
    if constexpr (std::is_same_v<S, float>) {
      if (p.kind != Remainder::none) keep_remainder<Access>(p, start, end, w);
    }
    Access::store(p.weight(), start, end, w);
    if (p.casts) Access::store(p.cast(), start, end, w);
  }
}

template <class S>
__device__ __forceinline__ S factor_at(const double* factor) {
  return factor ? static_cast<S>(*factor) : 1;
}

template <class Access, class Rule>
__device__ __forceinline__ void update_chunk(const Update& u, const Rule& rule, const Parameter& p, int64_t start,
                                             int64_t end) {
  using S = typename Access::Number;
  const S unscale = factor_at<S>(u.unscale), clip = factor_at<S>(u.clip);
  for (start += threadIdx.x * Pack<S>::size; start < end; start += blockDim.x * Pack<S>::size)
    update_pack<Access>(rule, p, start, end, unscale, clip, static_cast<Pack<S>*>(nullptr));
}

/// A warp stays together to the end of the chunk, because its threads share the moments' scales.
template <class Access>
__device__ __forceinline__ void update_with_narrow_moments(const Update& u, const Parameter& p, int64_t start,
                                                           int64_t end) {
  const AdamRule rule = u.rules[p.number];
  const NarrowMoments stored{p.first_moments, p.second_moments, p.moment_scales};
  const float unscale = factor_at<float>(u.unscale), clip = factor_at<float>(u.clip);
  for (start += threadIdx.x * Floats::size; start - start % moment_block < end; start += blockDim.x * Floats::size) {
    Floats moments[2];
    stored.load(start, end, moments[0], moments[1]);
    if (start < end) update_pack<Access>(rule, p, start, end, unscale, clip, moments);
    stored.store(start, end, moments[0], moments[1], rule.step);
  }
}

template <class Access, bool has_narrow_moments = false>
__global__ void __launch_bounds__(full_block, 2) update(MANTISSA_ARGUMENT Update u) {
  const bool is_skipped = u.apply && *u.apply == 0;
  for (int64_t index = blockIdx.x; index < u.batch.chunks(); index += gridDim.x) {
    const auto [p, start, end] = u.batch.find(index);
    if (is_skipped) {
      if (u.unscale || u.clip) update_chunk<Access>(u, nullptr, p, start, end);
    } else if constexpr (has_narrow_moments) {
      update_with_narrow_moments<Access>(u, p, start, end);
    } else if (u.op == UpdateOp::assign) {
      update_chunk<Access>(u, AssignRule(), p, start, end);
    } else if (u.op == UpdateOp::sgd) {
      update_chunk<Access>(u, SgdRule(u.settings, *u.rate), p, start, end);
    } else {
      update_chunk<Access>(u, AdamRule(u.rules[p.number]), p, start, end);
    }
  }
}

bool fits_vectors(const Parameter& p) {
  const Flat arrays[] = {p.weight(),
                         p.gradient(),
                         p.cast(),
                         {p.first_moments, DType::f32},
                         {p.second_moments, DType::f32},
                         p.has_stored_remainder() ? p.remainder() : Flat{}};
  return std::ranges::all_of(arrays, AlignedFlat::fits);
}

}  // namespace

void run(Context& gpu, const kind::Update& op, const Call& call) {
  // All memory is taken before the first launch, so that running out of it changes nothing.
  const auto count = static_cast<int>(op.parameters(call.in));
  const bool is_adam = op.op == UpdateOp::adam || op.op == UpdateOp::adamw;
  const Array rules = is_adam ? gpu.scratch<AdamRule>(count) : Array();
  const auto* rate = data_if<double>(call.in[op.learning_rate]);
  const auto* apply = data_if<std::uint8_t>(call.in[op.apply]);
  const Update shared{op.op,
                      op.settings,
                      rate,
                      data_if<double>(call.in[op.unscale]),
                      data_if<double>(call.in[op.clip]),
                      apply,
                      data_if<AdamRule>(&rules),
                      {}};
  Batches<Update> batches(shared, update<AlignedFlat>, update<AnyFlat<float>>, update<AnyFlat<double>>);
  Batches<Update> narrow(shared, update<AlignedFlat, true>, update<AnyFlat<float>, true>, nullptr);
  Flattener flat;
  for (int p = 0; p < count; ++p) {
    const Operands state = op.state_of(p, call.out);
    const Flat weight = flat(state[op.weight], true);
    const Flat remainder = flat(state[op.remainder], true);
    const Flat gradient = flat(call.in[op.gradients + p], state[op.final_gradient] != nullptr);
    const Flat cast = flat(state[op.cast], true);
    const Parameter parameter{weight.data,
                              remainder.data,
                              gradient.data,
                              cast.data,
                              flat(state[op.first_moment], true).data,
                              flat(state[op.second_moment], true).data,
                              data_if<float>(state[op.moment_scales]),
                              p,
                              weight.dtype,
                              remainder.dtype,
                              gradient.dtype,
                              cast.dtype,
                              remainder_kind(state[op.remainder])};
    const int64_t size = state[op.weight]->numel();
    if (is_adam && size_of(state[op.first_moment]->dtype()) < 4) {  // in one piece, so that no block is cut
      narrow.add(parameter, size, weight.dtype, fits_vectors(parameter) && size % 8 == 0);
    } else {
      batches.add(parameter, size, weight.dtype, fits_vectors(parameter));
    }
  }

  for (int p = 0; is_adam && p < count;) {
    StepCounts c{op.settings, op.op == UpdateOp::adamw, rate, apply, rules.data<AdamRule>() + p};
    while (p < count && c.count < std::ssize(c.steps))
      c.steps[c.count++] = op.state_of(p++, call.out)[op.step_count]->data<double>();
    launch_threads(gpu, count_steps, c.count, c);
  }
  for (const Batches<Update>* all : {&batches, &narrow}) {
    for (const auto& [kernel, u] : all->launches) launch_blocks(gpu, kernel, u.batch.chunks(), u.batch.threads(), u);
  }
  flat.write_back();
}

}  // namespace mantissa::detail::cuda
