// The elementwise table says which values each derivative reads, and the tape saves only those. Here every formula runs
// on a number type that records what it was computed from.
#include "support/testing.h"
#include "tensor/elementwise.h"

namespace traced {

using namespace mantissa::detail;

/// In place of a value, it holds the slots that the value depends on, one bit each. A constant depends on none.
struct Number {
  Number(double /*constant*/) {}
  Number(unsigned from, bool untouched) : slots(from), is_untouched(untouched) {}
  static Number of(Slot slot) { return {1U << slot, true}; }

  unsigned slots = 0;
  bool is_untouched = false;  // it is the value of one slot, with no arithmetic done on it
};

// Each function of the formulas depends on all of its arguments. A formula that calls a new one needs it added here.
#define UNARY(name) \
  Number name(Number x) { return {x.slots, false}; }
#define BINARY(name) \
  Number name(Number x, Number y) { return {x.slots | y.slots, false}; }
// clang-format off
UNARY(operator-) UNARY(abs) UNARY(sign) UNARY(floor) UNARY(round) UNARY(sqrt) UNARY(exp) UNARY(expm1) UNARY(log)
UNARY(log1p) UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(tanh)
UNARY(erf) UNARY(erfc) UNARY(lgamma) UNARY(sigmoid) UNARY(leading_power) UNARY(zeros_like)
BINARY(operator+) BINARY(operator-) BINARY(operator*) BINARY(operator/) BINARY(pow) BINARY(atan2)
BINARY(operator==) BINARY(operator!=) BINARY(operator<) BINARY(operator<=) BINARY(operator>) BINARY(operator>=)
BINARY(operator&&) BINARY(operator||)
#undef UNARY
#undef BINARY
Number where(Number condition, Number x, Number y) { return {condition.slots | x.slots | y.slots, false}; }
// clang-format on

std::string letters(unsigned slots) {
  std::string result;
  for (int slot = 0; slot < slot_count; ++slot) {
    if (slots >> slot & 1) result += "abcyg"[slot];
  }
  return result;
}

template <class F>
void check_row(const MapInfo& row) {
  INFO(std::string(row.name));
  const formula::Args<Number> args{Number::of(slot_a), Number::of(slot_b), Number::of(slot_c), Number::of(slot_y),
                                   Number::of(slot_g)};
  const unsigned only_for_derivative = std::is_same_v<F, formula::TanhDerivative>  ? 1U << slot_b
                                       : std::is_same_v<F, formula::TanhCurvature> ? 1U << slot_a
                                                                                   : 0;
  CHECK_EQ(letters(F::value(args).slots | only_for_derivative), letters(row.slots[0]));

  std::vector<Number> gradients;
  if constexpr (requires { F::da(args); }) gradients.push_back(F::da(args));
  if constexpr (requires { F::db(args); }) gradients.push_back(F::db(args));
  if constexpr (requires { F::dc(args); }) gradients.push_back(F::dc(args));
  REQUIRE_EQ(std::ssize(gradients), row.variants - 1);  // one word for each derivative
  for (std::size_t input = 0; input < gradients.size(); ++input) {
    CAPTURE(input);
    CHECK_EQ(letters(gradients[input].slots), letters(row.slots[1 + input]));
    CHECK_EQ(gradients[input].is_untouched, row.passes_g[input]);
  }
}

TEST_CASE("elementwise: the table lists exactly what each formula reads") {
#define ROW(name, F, ...) check_row<formula::F>(info(MapOp::name));
  MANTISSA_ELEMENTWISE(ROW)
#undef ROW
}

}  // namespace traced
