// Random numbers, for a vector of counters at a time. They have the bits that `Draw` in philox.h defines.
#include "random_bits.h"
#include "vec_exp.h"
#include "vec_trig.h"

namespace mantissa::detail::cpu::MANTISSA_SIMD {
namespace {

/// The random bits of up to a block of groups, and then the elements that they give.
class Groups {
 public:
  Groups(const Draw& draw, const std::uint64_t* state, int64_t first, int64_t count)
      : draw_(draw), first_(first), count_(count) {
    for (int64_t i = 0; i < count; i += lanes<double>) {
      const auto [low, high] = philox_lanes(state[0], state[1] + static_cast<std::uint64_t>(first + i));
      store_unaligned(words_[0] + i, low);
      store_unaligned(words_[1] + i, high);
    }
  }

  void write() const {
    if (draw_.op == RandomOp::keep) return write_survivors();
    if (draw_.op == RandomOp::normal) return write_normal();
    if (draw_.op == RandomOp::integer) return write_integers();
    const int digits = format_of(draw_.dtype).mantissa_bits + 1;
    write_pairs(place(),
                [&](int64_t i, int k) { return draw_.first + (draw_.second - draw_.first) * unit(k, i, digits); });
  }

 private:
  using V = Vec<double>;

  char* place() const { return static_cast<char*>(draw_.data) + 2 * first_ * size_of(draw_.dtype); }
  int64_t elements() const { return smaller(2 * count_, draw_.count - 2 * first_); }

  MANTISSA_SHARED V unit(int k, int64_t i, int digits) const {
    // AVX2 cannot convert 64-bit integers. Each half goes into the mantissa of a power of two, which is then taken
    // away.
    const Counters whole = load_unaligned<Counters>(words_[k] + i) >> (64 - digits);
    auto above = [](double power, Counters half) { return V(Native<double>(half | Counters(V(power).v))) - power; };
    return (above(0x1p84, whole >> 32) + above(0x1p52, whole & 0xffffffff)) * power_of_two(-digits);
  }

  /// Rounds `value(i, k)`, which is element k of the groups from i on, into `to`.
  template <class Value>
  MANTISSA_SHARED void write_pairs(void* to, const Value& value) const {
    alignas(64) double pairs[2 * block];
    for (int64_t i = 0; i < count_; i += lanes<double>) {
      const V even = value(i, 0), odd = value(i, 1);
      [&]<int... j>(std::integer_sequence<int, j...>) {
        constexpr int n = lanes<double>;
        V(__builtin_shufflevector(even.v, odd.v, (j / 2 + j % 2 * n)...)).store(pairs + 2 * i);
        V(__builtin_shufflevector(even.v, odd.v, (n / 2 + j / 2 + j % 2 * n)...)).store(pairs + 2 * i + n);
      }
      (std::make_integer_sequence<int, lanes<double>>());
    }
    store_run(draw_.dtype, to, 1, elements(), pairs);
  }

  /// Vector code differs from the C library in the last digits of a double. So each value is rounded from both ends of
  /// that doubt, and in the rare case that the ends disagree, the C library decides.
  void write_normal() const {
    if (draw_.dtype != DType::f64) {
      Buffer<double> values[2], doubt;
      for (int64_t i = 0; i < count_; i += lanes<double>) {
        constexpr auto twice_atanh = series<11>([](int k) { return 2.0 / (2 * k + 1); });
        const Split rest(1.0 - unit(0, i, 53));
        const V s = rest.fraction / (2.0 + rest.fraction);
        sqrt(-2.0 * fma(rest.exponent, 0.6931471805599453, s * twice_atanh(s * s))).store(doubt + i);
      }
      for (int64_t i = 0; i < count_; i += lanes<double>) {  // in two loops, each is short enough for turns to overlap
        const V radius = V::load(doubt + i);
        const QuarterTurns<double> angle(6.283185307179586 * unit(1, i, 53));
#pragma GCC unroll 2
        for (int k = 0; k < 2; ++k)
          (draw_.first + draw_.second * (radius * angle.sine_after(1 - k))).store(values[k] + i);
        (0x1p-47 * (::fabs(draw_.first) + ::fabs(draw_.second) * radius)).store(doubt + i);
      }
      Buffer<double> other_end;
      write_pairs(place(), [&](int64_t i, int k) { return V::load(values[k] + i) - V::load(doubt + i); });
      write_pairs(other_end, [&](int64_t i, int k) { return V::load(values[k] + i) + V::load(doubt + i); });
      if (std::memcmp(place(), other_end, elements() * size_of(draw_.dtype)) == 0) return;
    }
    for (int64_t i = 0; i < count_; ++i) draw_.write_pair({{words_[0][i], words_[1][i]}}, first_ + i);
  }

  void write_integers() const {
    int64_t values[2 * block];
    for (int64_t i = 0; i < 2 * count_; ++i) values[i] = draw_.integer(words_[i % 2][i / 2]);
    store_run(draw_.dtype, place(), 1, elements(), values);
  }

  void write_survivors() const {
    const std::uint64_t least = least_surviving(draw_.first);
    std::uint32_t flags[block];  // four bytes for each group
    for (int64_t i = 0; i < count_; i += lanes<double>) {
      Counters kept{};
      for (int k = 0; k < 4; ++k) {
        const Counters bits = load_unaligned<Counters>(words_[k / 2] + i) >> k % 2 * 32 & 0xffffffff;
        kept |= ~(bits - least) >> 63 << 8 * k;
      }
      store_unaligned(flags + i, __builtin_convertvector(kept, Native<std::uint32_t, lanes<double>>));
    }
    std::memcpy(static_cast<char*>(draw_.data) + 4 * first_, flags, smaller(4 * count_, draw_.count - 4 * first_));
  }

  const Draw& draw_;
  int64_t first_, count_;
  alignas(64) std::uint64_t words_[2][block];
};

}  // namespace

void run(const kind::Random& op, const Call& call) {
  auto* state = call.out[op.generator]->data<std::uint64_t>();
  const Draw draw(op, *call.out[op.result]);
  parallel_for(draw.groups(), 16, [&](int64_t begin, int64_t end) {
    for (; begin < end; begin += block) Groups(draw, state, begin, smaller(block, end - begin)).write();
  });
  state[1] += draw.groups();
}

}  // namespace mantissa::detail::cpu::MANTISSA_SIMD
