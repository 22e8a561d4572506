#include "op_table.h"
#include "tensor/shape_rules.h"

namespace {

Reference product(Reference a, Reference b) {
  const bool row = a.shape.size() == 1;
  const bool column = b.shape.size() == 1;
  if (row) a.shape = {1, a.shape[0]};
  if (column) b.shape = {b.shape[0], 1};
  const int64_t depth = a.shape.back();
  const Shape shape = common_shape({{with(a.shape, -1, 1), {}}, {with(b.shape, -2, 1), {}}});
  Reference result = tabulate(shape, [&](const Index& i) {
    long double sum = 0;
    for (int64_t k = 0; k < depth; ++k) sum += static_cast<long double>(a(with(i, -1, k))) * b(with(i, -2, k));
    return static_cast<double>(sum);
  });
  result.shape = detail::reduced_shape(shape, (unsigned{row} + 2 * unsigned{column}) << (shape.size() - 2), false);
  return result;
}

Reference affine(const References& x) {
  const Reference& w = x[1];
  const Reference y = product(x[0], tabulate({w.shape[1], w.shape[0]}, [&](const Index& i) {
                                return w({i[1], i[0]});
                              }));
  return x.size() == 2 ? y : tabulate(y.shape, [&](const Index& i) { return y(i) + x[2](i); });
}

Reference finish(const Reference& terms, Reduction reduction) {
  return reduction == Reduction::none ? terms
                                      : reduced(terms, {}, false, reduction == Reduction::mean ? average : total);
}

/// Label 1 is ignored.
Reference cross_entropy_of(const References& x, Reduction reduction) {
  double counted = 0;
  const std::size_t axis = x[0].shape.size() > 1 ? 1 : 0;
  const Reference terms = tabulate(x[1].shape, [&](const Index& i) {
    const auto label = static_cast<int64_t>(x[1](i));
    const Values logits = line(x[0], detail::with_axis(i, axis, 0), static_cast<int64_t>(axis));
    counted += label != 1;
    return label == 1 ? 0 : log_sum_exp(logits) - logits[label];
  });
  return reduction == Reduction::mean ? Reference{{}, {total(terms.data) / counted}} : finish(terms, reduction);
}

}  // namespace

void add_product_and_loss_rows(std::vector<OpRow>& table) {
  table.push_back({"matmul",
                   OP(matmul(x[0], x[1])),
                   IS(product(x[0], x[1])),
                   {{in({2, 3}), in({3, 4})},
                    {in({3}), in({3})},
                    {in({3}), in({2, 3, 2})},
                    {in({2, 2, 3}), in({3})},
                    {in({2, 1, 2, 3}), in({2, 3, 2})},
                    {in({2, 2, 3}), in({3, 2})},
                    {in({2, 0}), in({0, 3})},
                    {in({0, 2}), in({2, 3})},
                    {in({0, 2, 3}), in({0, 3, 2})},
                    {in({7, 19}), in({19, 67})},
                    {in({3, 50, 41}), in({3, 41, 70})}},
                   Gives::floating,
                   {BAD(matmul(ones({32, 10}), ones({20, 5})),
                        "matmul: cannot multiply f32[32, 10] by f32[20, 5]: the inner sizes 10 and 20 differ"),
                    BAD(matmul(ones({2, 1, 1}), ones({3, 1, 1})), "leading axes"),
                    BAD(matmul(ones({}), ones({1})), "at least one axis")}});
  table.push_back({"linear",
                   OP(linear(x[0], x[1], x.size() > 2 ? x[2] : Tensor())),
                   IS(affine(x)),
                   {{in({2, 3}), in({4, 3}), in({4})},
                    {in({3}), in({2, 3}), in({2})},
                    {in({2, 2, 3}), in({2, 3})},
                    {in({0, 3}), in({2, 3}), in({2})},
                    {in({2, 0}), in({3, 0}), in({3})},
                    {in({101, 35}), in({131, 35}), in({131})}},
                   Gives::floating,
                   {BAD(linear(ones({2, 3}), ones({4, 5})), "f32[2, 3]", "f32[4, 5]"),
                    BAD(linear(ones({3}), ones({3})), "[out, in]"),
                    BAD(linear(ones({3}), ones({4, 3}), ones({3})), "bias", "f32[3]")}});

  for (const Reduction reduction : {Reduction::mean, Reduction::sum, Reduction::none}) {
    const std::string how = reduction == Reduction::mean ? " mean" : reduction == Reduction::sum ? " sum" : " none";
    auto add = [&](const std::string& name, Tensor (*loss)(Tensor, Tensor, const LossOptions&),
                   double (*term)(double, double)) {
      table.push_back(
          {name + how,
           OP(loss(x[0], x[1], {reduction})),
           IS(finish(tabulate(x[0].shape, [&](const Index& i) { return term(x[0](i), x[1](i)); }), reduction)),
           {{in({2, 3}), in({2, 3})},
            {in({2, 3}), in({3})},
            {in({0}), in({0})},
            {in({}), in({})},
            {in({301, 130}), in({301, 130})}},
           Gives::real,
           {BAD(loss(ones({4, 1}), ones({4}), {}), "f32[4, 1]", "f32[4]")}});
    };
    add("mse_loss", mse_loss, [](double a, double b) { return (a - b) * (a - b); });
    add("l1_loss", l1_loss, [](double a, double b) { return std::abs(a - b); });
    add("binary_cross_entropy_with_logits", binary_cross_entropy_with_logits,
        [](double a, double b) { return b * std::log1p(std::exp(-a)) + (1 - b) * std::log1p(std::exp(a)); });

    table.push_back({"cross_entropy" + how,
                     OP(cross_entropy(x[0], x[1], {.ignore_index = 1, .reduction = reduction})),
                     IS(cross_entropy_of(x, reduction)),
                     {{in({5, 3}), in({5}, 3)},
                      {in({4}), in({}, 1)},
                      {in({2, 3, 3}), in({2, 3}, 3)},
                      {in({0, 3}), in({0}, 3)},
                      {in({9, 16}), in({9}, 16)},
                      {in({300, 67}), in({300}, 67)}},
                     Gives::real,
                     {BAD(cross_entropy(ones({1, 3}), full({1}, 3, DType::i64)), "index 3", "size 3"),
                      BAD(cross_entropy(ones({1, 3}), ones({1})), "integers"),
                      BAD(cross_entropy(ones({2, 3}), ones({3}, DType::i64)), "f32[2, 3]", "i64[3]"),
                      BAD(cross_entropy(ones({2, 0}), ones({2}, DType::i64)), "no classes")}});
  }
}
