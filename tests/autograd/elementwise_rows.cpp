// Rows for the elementwise ops. Their domains and result types come from the library's own table.
#include <algorithm>

#include "op_table.h"
#include "tensor/elementwise.h"

namespace {

using Real = long double;

Real logistic(Real a) { return 1 / (1 + std::exp(-a)); }

OpRow row(const std::string& name, std::function<Tensor(const Tensors&)> op, Real (*value)(Real, Real, Real),
          std::size_t inputs) {
  const auto* info = std::ranges::find(detail::map_table, name.substr(0, name.find(' ')), &detail::MapInfo::name);
  OpRow result{name, std::move(op), {}, {}};
  result.reference = AT(common_shape(x), static_cast<double>(value(x[0](i), x[1 % inputs](i), x[2 % inputs](i))));
  result.gives = info->yields == detail::Yields::same   ? Gives::same
                 : info->yields == detail::Yields::real ? Gives::real
                                                        : Gives::boolean;
  result.low = info->low;
  result.high = info->high;
  result.cases = {{in({}), in({}), in({})},
                  {in({2, 1, 3}), in({2, 1}), in({3})},
                  {in({0, 3}), in({1, 3}), in({})},
                  {in({3, 37}), in({37}), in({3, 1})},
                  {in({19}), in({19}), in({})},                  // on a GPU, whole packs and a short one
                  {in({2, 3, 16}), in({2, 1, 16}), in({3, 1})},  // and packs that are broadcast
                  {in({70, 515}), in({515}), in({70, 515})}};
  for (Inputs& shapes : result.cases) shapes.resize(inputs);
  if (inputs > 1)
    result.bad = {BAD(result.op({ones({2, 3}), ones({4}), ones({4})}), "f32[2, 3]", "f32[4]", "broadcast")};
  return result;
}

}  // namespace

#define VALUE(...) [](Real a, [[maybe_unused]] Real b, [[maybe_unused]] Real c) -> Real { return __VA_ARGS__; }
#define UNARY(name, ...) row(#name, OP(name(x[0])), VALUE(__VA_ARGS__), 1)
#define BINARY(name, ...) row(#name, OP(name(x[0], x[1])), VALUE(__VA_ARGS__), 2)
#define LIBM(name) UNARY(name, std::name(a))

void add_elementwise_rows(std::vector<OpRow>& table) {
  table.insert(table.end(),
               {BINARY(add, a + b),
                BINARY(sub, a - b),
                BINARY(mul, a * b),
                BINARY(div, a / b),
                BINARY(pow, std::pow(a, b)),
                BINARY(atan2, std::atan2(a, b)),
                BINARY(maximum, std::max(a, b)),
                BINARY(minimum, std::min(a, b)),
                BINARY(eq, a == b),
                BINARY(ne, a != b),
                BINARY(lt, a < b),
                BINARY(le, a <= b),
                BINARY(gt, a > b),
                BINARY(ge, a >= b),
                BINARY(logical_and, a != 0 && b != 0),
                BINARY(logical_or, a != 0 || b != 0),
                BINARY(logical_xor, (a != 0) != (b != 0)),
                UNARY(logical_not, a == 0),
                LIBM(isnan),
                LIBM(isinf),
                LIBM(isfinite),
                LIBM(abs),
                LIBM(floor),
                LIBM(ceil),
                LIBM(sqrt),
                LIBM(exp),
                LIBM(expm1),
                LIBM(log),
                LIBM(log1p),
                LIBM(log2),
                LIBM(lgamma),
                LIBM(sin),
                LIBM(cos),
                LIBM(tan),
                LIBM(asin),
                LIBM(acos),
                LIBM(atan),
                LIBM(sinh),
                LIBM(cosh),
                LIBM(tanh),
                LIBM(erf),
                UNARY(neg, -a),
                UNARY(sign, (a > 0) - (a < 0)),
                UNARY(round, std::nearbyint(a)),
                UNARY(square, a * a),
                UNARY(reciprocal, 1 / a),
                UNARY(rsqrt, 1 / std::sqrt(a)),
                UNARY(sigmoid, logistic(a)),
                UNARY(softplus, a > 100 ? a : std::log1p(std::exp(a))),
                UNARY(relu, std::max<Real>(a, 0)),
                UNARY(leaky_relu, a > 0 ? a : 0.01 * a),
                UNARY(silu, a * logistic(a)),
                UNARY(gelu, a / 2 * std::erfc(-a / std::sqrt(2.0L))),
                UNARY(gelu_tanh, a * logistic(2 * std::sqrt(2 / std::acos(-1.0L)) * (a + 0.044715L * a * a * a))),
                row("clamp", OP(clamp(x[0], x[1], x[2])), VALUE(std::min(std::max(a, b), c)), 3),
                row("where", OP(where(x[2] > 0, x[0], x[1])), VALUE(c > 0 ? a : b), 3),
                row("pow with a scalar exponent", OP(pow(x[0], 3.0)), VALUE(a * a * a), 1),
                row("pow with a scalar base", OP(pow(0.7, x[0])), VALUE(std::pow(0.7, a)), 1),
                row("div of a scalar", OP(0.1 / x[0]), VALUE(0.1 / a), 1)});
}
