// Rows for attention.
#include "op_table.h"

namespace {

/// Keys or values with a head for each head of the queries, if they have fewer.
Reference for_each_head(const Reference& x, const Reference& queries) {
  if (x.shape.size() < 3 || queries.shape.size() < 3 || x.shape[-3] >= queries.shape[-3]) return x;
  const int64_t group = queries.shape[-3] / x.shape[-3];
  return tabulate(with(x.shape, -3, queries.shape[-3]), [&](const Index& i) { return x(with(i, -3, i[-3] / group)); });
}

/// The mask is input 3, if there is one, and is added if the queries are `aligned_at_end`. `gains` is what dropout
/// multiplies the weights by.
Reference attention_of(References x, bool causal, const Reference& gains = {{}, {1}}, bool aligned_at_end = false) {
  for (const int i : {1, 2}) x[i] = for_each_head(x[i], x[0]);
  const int64_t depth = x[0].shape[-1];
  const int64_t keys = x[1].shape[-2];
  const Shape heads = common_shape({{with(x[0].shape, -1, 1), {}}, {with(with(x[1].shape, -1, 1), -2, 1), {}}});
  const Reference scores = tabulate(with(heads, -1, keys), [&](const Index& i) -> double {
    if (causal && i[-1] > i[-2] + (aligned_at_end ? keys - x[0].shape[-2] : 0)) return -INFINITY;
    if (x.size() > 3 && (aligned_at_end ? x[3](i) < -1 : x[3](i) == 0)) return -INFINITY;
    double sum = 0;
    for (int64_t d = 0; d < depth; ++d) sum += x[0](with(i, -1, d)) * x[1](with(with(i, -2, i[-1]), -1, d));
    return sum / std::sqrt(std::max<int64_t>(depth, 1)) + (aligned_at_end && x.size() > 3 ? x[3](i) : 0);
  });
  const Reference totals = reduced(scores, -1, true, [](const Values& row) {
    return std::ranges::all_of(row, [](double s) { return std::isinf(s); }) ? 0 : log_sum_exp(row);
  });
  const Reference p =
      tabulate(scores.shape, [&](const Index& i) { return std::exp(scores(i) - totals(i)) * gains(i); });
  return tabulate(with(heads, -1, x[2].shape[-1]), [&](const Index& i) {
    double sum = 0;
    for (int64_t k = 0; k < keys; ++k) sum += p(with(i, -1, k)) * x[2](with(i, -2, k));
    return sum;
  });
}

/// With equal scores and the identity for v, attention shows what its dropout does to each weight.
Reference attention_gains(const References& x) {
  const int64_t keys = x[1].shape[-2];
  const Tensor q = zeros(x[0].shape, DType::f64);
  return reference_of(keys * seeded([&] { return attention(q, zeros(x[1].shape), eye(keys), {.dropout = 0.25}); }));
}

}  // namespace

void add_attention_rows(std::vector<OpRow>& table) {
  const int rounded_weights = 1;  // the tensor cores read them in 16 bits
  const Tensor head = ones({3, 4});
  for (const bool causal : {false, true}) {
    table.push_back(
        {causal ? "attention causal" : "attention plain",
         OP(attention(x[0], x[1], x[2],
                      {.causal = causal, .mask = x.size() > 3 ? x[3] != 0 : Tensor(), .align = Align::start})),
         IS(attention_of(x, causal)),
         {{in({1, 2, 3, 2}), in({1, 2, 3, 2}), in({1, 2, 3, 2})},
          {in({4, 2}), in({2, 2}), in({2, 3}), in({4, 2}, 2)},
          {in({2, 2, 2}), in({1, 3, 2}), in({1, 3, 1}), in({3}, 2)},
          {in({4, 2, 2}), in({2, 3, 2}), in({2, 3, 1}), in({4, 1, 3}, 3)},
          {in({2, 6, 3, 8}), in({1, 2, 4, 8}), in({2, 1, 4, 8})},
          {in({1, 2, 2}), in({3, 2, 2}), in({2, 1})},
          {in({2, 3}), in({0, 3}), in({0, 2})},
          {in({0, 2, 3}), in({0, 2, 3}), in({0, 2, 3})},
          {in({2, 0}), in({3, 0}), in({3, 2})},
          {in({4, 0, 3}), in({2, 2, 3}), in({2, 2, 3})},
          {in({3, 72}), in({4, 72}), in({4, 5})},
          {in({2, 4}), in({3, 4}), in({3, 136})},
          {in({5, 17}), in({19, 17}), in({19, 16})},
          {in({3, 101, 5}), in({3, 67, 5}), in({3, 67, 3}), in({101, 67}, 4)}},
         Gives::floating,
         {BAD(attention(head, ones({3, 5}), head), "f32[3, 5]", "last sizes"),
          BAD(attention(head, head, ones({2, 4})), "different lengths"),
          BAD(attention(ones({4}), head, head), "two axes"),
          BAD(attention(ones({2, 3, 4}), ones({3, 3, 4}), head), "leading axes"),
          BAD(attention(ones({6, 3, 4}), ones({4, 3, 4}), head), "heads", "divides"),
          BAD(attention(ones({6, 3, 4}), ones({2, 3, 4}), ones({3, 3, 4})), "heads", "divides"),
          BAD(attention(head, head, head, {.mask = ones({3, 3}, DType::i64)}), "boolean"),
          BAD(attention(head, head, head, {.mask = head > 0}), "[3, 4]", "[3, 3]"),
          BAD(attention(head, head, head, {.dropout = -1}), "dropout", "-1")},
         -1.5,
         1.5,
         rounded_weights});
  }
  auto at_end = [](const Tensors& x) {
    const Tensor mask =
        x.size() > 3 ? where(x[3] < -1, -INFINITY, x[3].to(promote_types(x[3].dtype(), DType::f32))) : Tensor();
    return attention(x[0], x[1], x[2], {.causal = true, .mask = mask, .align = Align::end});
  };
  table.push_back({"attention aligned at the end, with an added mask",
                   at_end,
                   IS(attention_of(x, true, {{}, {1}}, true)),
                   {{in({2, 2, 2}), in({1, 3, 2}), in({1, 3, 2}), in({2, 3})},
                    {in({4, 2}), in({2, 2}), in({2, 3}), in({2})},
                    {in({6, 1, 8}), in({2, 37, 8}), in({2, 37, 8})},
                    {in({70, 8}), in({3, 8}), in({3, 8})},
                    {in({4, 67, 5}), in({2, 101, 5}), in({2, 101, 3}), in({4, 1, 101})}},
                   Gives::floating,
                   {},
                   -1.5,
                   1.5,
                   rounded_weights});
  table.push_back({"attention with dropout",
                   OP(seeded([&] {
                     return attention(x[0], x[1], x[2], {.causal = true, .dropout = 0.25, .align = Align::start});
                   })),
                   IS(attention_of(x, true, attention_gains(x))),
                   {{in({2, 3, 2}), in({2, 3, 2}), in({2, 3, 2})},
                    {in({4, 2, 2}), in({2, 3, 2}), in({2, 3, 2})},
                    {in({3, 70, 4}), in({3, 67, 4}), in({3, 67, 3})}},
                   Gives::floating,
                   {},
                   -1.5,
                   1.5,
                   rounded_weights});
}
