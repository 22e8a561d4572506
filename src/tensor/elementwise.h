// The table of elementwise ops. Each row gives a CPU and a CUDA kernel, a differentiable backward, and cases in the
// tests.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "dtype.h"
#include "formulas.h"

namespace mantissa::detail {

/// The dtype of an op's result.
enum class Yields : std::uint8_t {
  same,     ///< that of its promoted inputs
  real,     ///< likewise, but integers become the default floating type
  boolean,  ///< true or false, with no gradient
};

// `reads` has one word for each differentiable input: the values that its derivative reads besides g, which are the
// ones that the tape must save. "-" reads none, and "=" passes g on unchanged. A capital is saved only for higher
// derivatives. The tests draw from [low, high].
// clang-format off
#define MANTISSA_ELEMENTWISE(ROW)                                                  \
  /*  name         formula       inputs  yields   autocast  reads         low  high */ \
  ROW(copy,        Copy,         1,      same,    other,    "=",          -3,   3)   \
  ROW(add,         Add,          2,      same,    other,    "= =",        -3,   3)   \
  ROW(sub,         Sub,          2,      same,    other,    "= -",        -3,   3)   \
  ROW(mul,         Mul,          2,      same,    other,    "b a",        -3,   3)   \
  ROW(div,         Div,          2,      real,    other,    "b ab",       0.5,  3)   \
  ROW(pow,         Pow,          2,      real,    deny,     "ab ab",      0.5,  3)   \
  ROW(atan2,       Atan2,        2,      real,    other,    "ab ab",      0.5,  3)   \
  ROW(maximum,     Maximum,      2,      same,    other,    "ab ab",      -3,   3)   \
  ROW(minimum,     Minimum,      2,      same,    other,    "ab ab",      -3,   3)   \
  ROW(clamp,       Clamp,        3,      same,    other,    "abc abc abc", -3,  3)   \
  ROW(where,       Where,        3,      same,    other,    "c c",        -3,   3)   \
  ROW(dropout,     Dropout,      3,      real,    other,    "bc",         -3,   3)   \
  ROW(neg,         Neg,          1,      same,    other,    "-",          -3,   3)   \
  ROW(abs,         Abs,          1,      same,    other,    "a",          -3,   3)   \
  ROW(sign,        Sign,         1,      same,    other,    "-",          -3,   3)   \
  ROW(floor,       Floor,        1,      same,    other,    "-",          -3,   3)   \
  ROW(ceil,        Ceil,         1,      same,    other,    "-",          -3,   3)   \
  ROW(round,       Round,        1,      same,    other,    "-",          -3,   3)   \
  ROW(square,      Square,       1,      same,    deny,     "a",          -3,   3)   \
  ROW(reciprocal,  Reciprocal,   1,      real,    deny,     "y",          0.5,  3)   \
  ROW(sqrt,        Sqrt,         1,      real,    other,    "y",          0.5,  9)   \
  ROW(rsqrt,       Rsqrt,        1,      real,    deny,     "y",          0.5,  9)   \
  ROW(exp,         Exp,          1,      real,    deny,     "y",          -3,   3)   \
  ROW(expm1,       Expm1,        1,      real,    deny,     "a",          -3,   3)   \
  ROW(log,         Log,          1,      real,    deny,     "a",          0.5,  9)   \
  ROW(log2,        Log2,         1,      real,    deny,     "a",          0.5,  9)   \
  ROW(lgamma,      Lgamma,       1,      real,    deny,     "",           0.5,  9)   \
  ROW(log1p,       Log1p,        1,      real,    deny,     "a",          -0.5, 9)   \
  ROW(sin,         Sin,          1,      real,    other,    "a",          -6,   6)   \
  ROW(cos,         Cos,          1,      real,    other,    "a",          -6,   6)   \
  ROW(tan,         Tan,          1,      real,    deny,     "y",          -1.2, 1.2) \
  ROW(asin,        Asin,         1,      real,    deny,     "a",          -0.8, 0.8) \
  ROW(acos,        Acos,         1,      real,    deny,     "a",          -0.8, 0.8) \
  ROW(atan,        Atan,         1,      real,    other,    "a",          -3,   3)   \
  ROW(sinh,        Sinh,         1,      real,    deny,     "a",          -3,   3)   \
  ROW(cosh,        Cosh,         1,      real,    deny,     "a",          -3,   3)   \
  ROW(tanh,        Tanh,         1,      real,    other,    "aY",         -3,   3)   \
  ROW(erf,         Erf,          1,      real,    other,    "a",          -3,   3)   \
  ROW(sigmoid,     Sigmoid,      1,      real,    other,    "a",          -6,   6)   \
  ROW(softplus,    Softplus,     1,      real,    deny,     "a",          -6,   6)   \
  ROW(relu,        Relu,         1,      same,    other,    "y",          -3,   3)   \
  ROW(leaky_relu,  LeakyRelu,    2,      real,    other,    "ab",         -3,   3)   \
  ROW(silu,        Silu,         1,      real,    other,    "a",          -6,   6)   \
  ROW(gelu,        Gelu,         1,      real,    other,    "a",          -3,   3)   \
  ROW(gelu_tanh,   GeluTanh,     1,      real,    other,    "a",          -3,   3)   \
  ROW(logit_loss,  LogitLoss,    2,      real,    deny,     "ab a",       -3,   3)   \
  ROW(standardize, Standardize,  3,      real,    other,    "c c ab",     -3,   3)   \
  ROW(tanh_derivative, TanhDerivative, 2, real,  other,    "Aby",        -3,   3)   \
  ROW(tanh_curvature, TanhCurvature, 3,  real,    other,    "bc",         -3,   3)   \
  ROW(normal_cdf,  NormalCdf,    1,      real,    other,    "a",          -3,   3)   \
  ROW(eq,          Equal,        2,      boolean, other,    "",           -3,   3)   \
  ROW(ne,          NotEqual,     2,      boolean, other,    "",           -3,   3)   \
  ROW(lt,          Less,         2,      boolean, other,    "",           -3,   3)   \
  ROW(le,          LessEqual,    2,      boolean, other,    "",           -3,   3)   \
  ROW(gt,          Greater,      2,      boolean, other,    "",           -3,   3)   \
  ROW(ge,          GreaterEqual, 2,      boolean, other,    "",           -3,   3)   \
  ROW(logical_and, And,          2,      boolean, other,    "",           -3,   3)   \
  ROW(logical_or,  Or,           2,      boolean, other,    "",           -3,   3)   \
  ROW(logical_xor, Xor,          2,      boolean, other,    "",           -3,   3)   \
  ROW(logical_not, Not,          1,      boolean, other,    "",           -3,   3)   \
  ROW(isnan,       IsNan,        1,      boolean, other,    "",           -3,   3)   \
  ROW(isinf,       IsInf,        1,      boolean, other,    "",           -3,   3)   \
  ROW(isfinite,    IsFinite,     1,      boolean, other,    "",           -3,   3)
// clang-format on

enum class MapOp : std::uint8_t {
#define ROW(name, ...) name,
  MANTISSA_ELEMENTWISE(ROW)
#undef ROW
};

/// The operands of a map kernel, in the order of `formula::Args`.
enum Slot : std::uint8_t { slot_a, slot_b, slot_c, slot_y, slot_g, slot_count };

struct MapInfo {
  const char* name;
  int inputs;
  Yields yields;
  CastClass cast;
  double low, high;
  int variants = 1;                 // the value, and one for each derivative
  std::array<unsigned, 4> slots{};  // for each variant, the slots that it reads, one bit each
  unsigned for_higher = 0;          // the slots that only higher derivatives need
  std::array<bool, 3> passes_g{};   // for each input, whether its gradient is g itself

  constexpr MapInfo(const char* op, int count, Yields result, CastClass autocast, std::string_view reads, double from,
                    double to)
      : name(op), inputs(count), yields(result), cast(autocast), low(from), high(to) {
    slots[0] = (1U << inputs) - 1;
    char previous = ' ';
    for (const char letter : reads) {
      if (previous == ' ') slots[variants++] = 1U << slot_g;
      if (letter == '=') passes_g[variants - 2] = true;
      if (letter >= 'a') slots[variants - 1] |= 1U << (letter == 'y' ? slot_y : letter - 'a');
      if (letter >= 'A' && letter < 'a') for_higher |= 1U << (letter == 'Y' ? slot_y : letter - 'A');
      previous = letter;
    }
  }
};

inline constexpr MapInfo map_table[] = {
#define ROW(name, F, inputs, yields, cast, reads, low, high) \
  {#name, inputs, Yields::yields, CastClass::cast, reads, low, high},
    MANTISSA_ELEMENTWISE(ROW)
#undef ROW
};

constexpr const MapInfo& info(MapOp op) { return map_table[static_cast<int>(op)]; }

/// For each op and variant, `Make::function<Formula, op, variant>()`, or null past the op's last variant.
template <class Make>
struct MapFunctions {
  using Function = typename Make::Function;

  template <class F, MapOp op, int variant>
  static constexpr Function entry() {
    if constexpr (variant < info(op).variants) return Make::template function<F, op, variant>();
    return nullptr;
  }

  static constexpr Function table[][4] = {
#define ROW(name, F, ...)                                                                                         \
  {entry<formula::F, MapOp::name, 0>(), entry<formula::F, MapOp::name, 1>(), entry<formula::F, MapOp::name, 2>(), \
   entry<formula::F, MapOp::name, 3>()},
      MANTISSA_ELEMENTWISE(ROW)
#undef ROW
  };
};

}  // namespace mantissa::detail
