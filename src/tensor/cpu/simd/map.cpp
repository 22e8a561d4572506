// Elementwise ops: one loop, instantiated for every formula.
#include "../../elementwise.h"
#include "stream.h"
#include "vec_math.h"

namespace mantissa::detail::cpu::MANTISSA_SIMD {
namespace {

template <class S>
struct Loops {
  using Function = void (*)(S* out, const S* const* in, int64_t count);

  template <class F, int variant, unsigned slots>
  static void loop(S* out, const S* const* in, int64_t count) {
    const S* const from[slot_count] = {in[0], in[1], in[2], in[3], in[4]};  // locals, which stores cannot change
    for (int64_t i = 0; i < count; i += lanes<S>) {
      auto at = [&](Slot slot) { return slots >> slot & 1 ? Vec<S>::load(from[slot] + i) : Vec<S>(0.0); };
      formula::evaluate<F, variant, Vec<S>>({at(slot_a), at(slot_b), at(slot_c), at(slot_y), at(slot_g)})
          .store(out + i);
    }
  }

  template <class F, MapOp op, int variant>
  static constexpr Function function() {
    if constexpr (std::is_integral_v<S> && (variant > 0 || info(op).yields == Yields::real)) {
      return nullptr;
    } else {
      return loop<F, variant, info(op).slots[variant]>;
    }
  }
};

template <class S>
void map(const Call& call) {
  const auto loop = MapFunctions<Loops<S>>::table[call.op][call.variant];
  const unsigned slots = map_table[call.op].slots[call.variant];
  const bool is_copy = static_cast<MapOp>(call.op) == MapOp::copy && call.variant == 0;
  const int64_t count = call.out[0]->numel();
  const Stream out(*call.out[0]);
  Stream in[slot_count];
  for (int s = 0; s < slot_count; ++s) {
    if (slots >> s & 1 && call.in[s]) new (&in[s]) Stream(*call.in[s], call.out[0]->shape());
  }

  parallel_for(ceil_div(count, block), block, [&](int64_t begin, int64_t end) {
    Buffer<S> buffers[slot_count];
    Buffer<S> result;
    const S* values[slot_count] = {};
    unsigned streamed = 0;
    for (int s = 0; s < slot_count; ++s) {
      if (!(slots >> s & 1)) continue;
      if (call.in[s] && call.in[s]->numel() > 1) {
        streamed |= 1U << s;
        continue;
      }
      // A single value is spread over its buffer once.
      const auto value = Vec<S>::all(call.in[s] ? in[s].get<S>(0) : cast_number<S>(call.scalars[s]));
      for (int64_t i = 0; i < smaller(count, block); i += lanes<S>) value.store(buffers[s] + i);
      values[s] = buffers[s];
    }
    for (int64_t start = begin * block; start < smaller(end * block, count); start += block) {
      const int64_t n = smaller(block, count - start);
      S* to = out.place<S>(start, n, result);
      if (is_copy && streamed && to != result) {  // converting is all the work: skip the buffer
        in[0].load(start, n, to, S{});
        continue;
      }
      for (int s = 0; s < slot_count; ++s) {
        if (streamed >> s & 1) values[s] = in[s].read<S>(start, n, buffers[s]);
      }
      if (is_copy) {
        out.store(start, n, values[0]);
      } else {
        loop(to, values, n);
        out.write<S>(start, n, to, result);
      }
    }
  });
}

}  // namespace

void run_map(const Call& call) {
  if (call.out[0]->numel() > 0) with_compute_type(call.compute, [&]<class S>(S) { map<S>(call); });
}

}  // namespace mantissa::detail::cpu::MANTISSA_SIMD
