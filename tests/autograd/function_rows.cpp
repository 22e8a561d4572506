// Rows for the ops of functions.h, and for those options of the core's ops that are compositions too.
#include <numeric>

#include "op_table.h"
#include "tensor/shape_rules.h"

namespace {

double product_of(const Values& list) {
  return static_cast<double>(std::accumulate(list.begin(), list.end(), 1.0L, std::multiplies()));
}

/// The places of a line's values, from the largest to the smallest.
std::vector<int64_t> falling_order(const Values& list) {
  std::vector<int64_t> places(list.size());
  std::iota(places.begin(), places.end(), 0);
  std::ranges::stable_sort(places, std::greater(), [&](int64_t i) { return list[i]; });
  return places;
}

void add_arranging_rows(std::vector<OpRow>& table) {
  const auto shapes = each({{2, 3}, {3, 1, 4}, {0, 2}, {2, 0}, {5, 19}, {130, 35}});
  const Tensor matrix = ones({2, 3});
  table.push_back({"sort",
                   OP(sort(x[0], 0, true).values),
                   AT(x[0].shape, x[0](with(i, 0, falling_order(line(x[0], i, 0))[i[0]]))),
                   shapes,
                   Gives::same,
                   {BAD(sort(matrix, 2), "axis 2")}});
  table.push_back({"argsort",
                   OP(argsort(x[0], -1, true)),
                   AT(x[0].shape, falling_order(line(x[0], i, -1))[i[-1]]),
                   shapes,
                   Gives::index,
                   {BAD(argsort(matrix, 2), "axis 2")}});
  table.push_back({"flip",
                   OP(flip(x[0], {0, -1})),
                   AT(x[0].shape, x[0](with(with(i, 0, x[0].shape[0] - 1 - i[0]), -1, x[0].shape[-1] - 1 - i[-1]))),
                   shapes,
                   Gives::same,
                   {BAD(flip(matrix, 2), "axis 2"), BAD(flip(matrix, {0, 0}), "0")}});
  table.push_back({"roll",
                   OP(roll(x[0], -7, -1)),
                   AT(x[0].shape, x[0](with(i, -1, (i[-1] + 7) % x[0].shape[-1]))),
                   shapes,
                   Gives::same,
                   {BAD(roll(matrix, 1, 2), "axis 2")}});
  auto diagonal_of = [](const Reference& x) {  // where the first index is the last plus 1
    const int64_t count = std::max<int64_t>(std::min(x.shape[0] - 1, x.shape[-1]), 0);
    return tabulate(with(detail::without_axis(x.shape, 0), -1, count),
                    [&](const Index& i) { return x(detail::with_axis(i, 0, i[-1] + 1)); });
  };
  table.push_back({"diagonal",
                   OP(diagonal(x[0], 1, -1, 0)),
                   IS(diagonal_of(x[0])),
                   shapes,
                   Gives::same,
                   {BAD(diagonal(ones({3})), "two axes"), BAD(diagonal(matrix, 0, 1, -1), "different axes")}});
  auto picked = [](const References& x) {
    return tabulate(with(detail::with_axis(x[1].shape, x[1].shape.size(), 0), -1, x[0].shape[1]), [&](const Index& i) {
      return x[0](
          {(static_cast<int64_t>(x[1](detail::leading(i, i.size() - 1))) + x[0].shape[0] - 1) % x[0].shape[0], i[-1]});
    });
  };
  table.push_back(
      {"operator[] by integers",
       OP(x[0][x[1] - 1]),
       picked,
       {{in({3, 2}), in({2, 2}, 4)}, {in({3, 2}), in({}, 3)}, {in({3, 2}), in({0}, 3)}, {in({50, 70}), in({500}, 51)}},
       Gives::same,
       {BAD(matrix[full({1}, -3, DType::i64)], "index -3", "size 2"), BAD(matrix[ones({1})], "integers")}});
  auto masked = [](const References& x) {
    Values kept;
    for (std::size_t i = 0; i < x[0].data.size(); ++i) {
      if (x[1].data[i / x[0].shape[2]] != 0) kept.push_back(x[0].data[i]);
    }
    return Reference{{std::ssize(kept) / x[0].shape[2], x[0].shape[2]}, kept};
  };
  table.push_back(
      {"operator[] by a mask",
       OP(x[0][x[1] != 0]),
       masked,
       {{in({2, 3, 2}), in({2, 3}, 2)}, {in({2, 3, 2}), in({2, 3}, 1)}, {in({40, 50, 20}), in({40, 50}, 3)}},
       Gives::same,
       {BAD(matrix[ones({3}) > 0], "boolean[3]", "f32[2, 3]")}});
}

void add_arithmetic_rows(std::vector<OpRow>& table) {
  const auto shapes = each({{2, 3}, {3, 1, 4}, {0, 2}, {2, 0}, {2, 7}, {3001, 11}});
  table.push_back({"prod",
                   OP(prod(x[0], -1, true)),
                   IS(reduced(x[0], -1, true, product_of)),
                   shapes,
                   Gives::counted,
                   {BAD(prod(ones({2}), 1), "axis 1")},
                   -1.6,
                   1.6});
  table.push_back({"prod of all",
                   OP(prod(x[0])),
                   IS(reduced(x[0], {}, false, product_of)),
                   each({{2, 3}, {}, {3, 3}}),
                   Gives::counted,
                   {},
                   -1.6,
                   1.6});
  auto running = [](Values list, int64_t last) { return list.resize(last + 1), product_of(list); };
  table.push_back({"cumprod",
                   OP(cumprod(x[0], -1)),
                   AT(x[0].shape, running(line(x[0], i, -1), i[-1])),
                   shapes,
                   Gives::counted,
                   {BAD(cumprod(ones({2}), 1), "axis 1")},
                   -1.6,
                   1.6});
  table.push_back({"log_sigmoid",
                   OP(log_sigmoid(x[0])),
                   AT(x[0].shape, -std::log1p(std::exp(-x[0](i)))),
                   shapes,
                   Gives::real,
                   {},
                   -6,
                   6});

  auto contracted = [](const References& x) {
    return tabulate({x[1].shape[2], x[0].shape[0], x[0].shape[1]}, [&](const Index& i) {
      long double sum = 0;
      for (int64_t j = 0; j < x[0].shape[2]; ++j)
        sum += static_cast<long double>(x[0]({i[1], i[2], j})) * x[1]({i[1], j, i[0]});
      return static_cast<double>(sum);
    });
  };
  const Tensor matrix = ones({2, 3});
  table.push_back({"einsum",
                   OP(einsum("bij, bjk -> kbi", x)),
                   contracted,
                   {{in({2, 2, 3}), in({2, 3, 2})},
                    {in({2, 2, 3}), in({1, 3, 1})},
                    {in({2, 2, 0}), in({2, 0, 2})},
                    {in({3, 50, 41}), in({3, 41, 70})}},
                   Gives::counted,
                   {BAD(einsum("ij,jk", {matrix}), "2 operands", "got 1"),
                    BAD(einsum("ij,jk", {matrix, matrix}), "j has the size 2", "elsewhere 3"),
                    BAD(einsum("ijk", {matrix}), "\"ijk\"", "f32[2, 3]"), BAD(einsum("ij->k", {matrix}), "letter k"),
                    BAD(einsum("ij->ii", {matrix}), "twice"), BAD(einsum("i1", {matrix}), "letters"),
                    BAD(einsum("ii", {matrix}), "size 3")}});

  const std::vector<Inputs> pairs = {
      {in({2, 3}), in({2, 3})}, {in({2, 3}), in({3})}, {in({0}), in({0})}, {in({301, 130}), in({301, 130})}};
  auto huber = [](double d) { return std::abs(d) <= 1.5 ? d * d / 2 : 1.5 * (std::abs(d) - 0.75); };
  table.push_back({"huber_loss",
                   OP(huber_loss(x[0], x[1], {Reduction::none, 1.5})),
                   AT(x[0].shape, huber(x[0](i) - x[1](i))),
                   pairs,
                   Gives::real,
                   {BAD(huber_loss(matrix, matrix, {.delta = 0}), "delta", "is 0"),
                    BAD(huber_loss(ones({4, 1}), ones({4})), "f32[4, 1]")}});
  for (const bool is_log : {false, true}) {
    auto divergence = [=](const References& x) {
      const Reference terms = tabulate(x[0].shape, [&](const Index& i) {
        return is_log ? std::exp(x[1](i)) * (x[1](i) - x[0](i)) : x[1](i) * (std::log(x[1](i)) - x[0](i));
      });
      return Reference{{}, {total(terms.data) / static_cast<double>(x[0].shape[0])}};
    };
    table.push_back({is_log ? "kl_div of logarithms" : "kl_div",
                     OP(kl_div(x[0], x[1], {Reduction::batchmean, is_log})),
                     divergence,
                     pairs,
                     Gives::real,
                     {BAD(kl_div(ones({4, 1}), ones({4})), "f32[4, 1]")},
                     0.1,
                     1});
  }
}

/// Logits [N, classes], labels or probabilities, and the classes' weights, with a smoothing of 1/4. Label 1 is ignored.
Reference smoothed_cross_entropy(const References& x) {
  const int64_t classes = x[0].shape[1];
  const bool has_labels = x[1].shape.size() == 1;
  const Reference totals = reduced(x[0], 1, true, log_sum_exp);
  Values terms, shares;
  for (int64_t n = 0; n < x[0].shape[0]; ++n) {
    if (has_labels && x[1].data[n] == 1) continue;
    shares.push_back(has_labels ? x[2].data[static_cast<int64_t>(x[1].data[n])] : 1);
    for (int64_t c = 0; c < classes; ++c) {
      const double p = has_labels ? x[1].data[n] == static_cast<double>(c) : x[1]({n, c});
      terms.push_back(x[2].data[c] * (0.75 * p + 0.25 / static_cast<double>(classes)) *
                      (totals.data[n] - x[0]({n, c})));
    }
  }
  return {{}, {total(terms) / total(shares)}};
}

Reference resized(const Reference& x, Size2d size, bool blends) {
  return tabulate(with(with(x.shape, -2, size.height), -1, size.width), [&](const Index& i) {
    if (!blends) return x(with(with(i, -2, i[-2] * x.shape[-2] / size.height), -1, i[-1] * x.shape[-1] / size.width));
    auto share = [&](int axis, int64_t count, int64_t pixel) {
      const long double centre = (i[axis] + 0.5L) * x.shape[axis] / count - 0.5L;
      return std::max(1 - std::abs(std::clamp<long double>(centre, 0, x.shape[axis] - 1) - pixel), 0.0L);
    };
    long double sum = 0;
    for (int64_t row = 0; row < x.shape[-2]; ++row) {
      for (int64_t column = 0; share(-2, size.height, row) > 0 && column < x.shape[-1]; ++column)
        sum += share(-2, size.height, row) * share(-1, size.width, column) * x(with(with(i, -2, row), -1, column));
    }
    return static_cast<double>(sum);
  });
}

Reference adaptively_pooled(const Reference& x, Size2d size) {
  return tabulate(with(with(x.shape, -2, size.height), -1, size.width), [&](const Index& i) {
    Values pixels;
    for (int64_t row = i[-2] * x.shape[-2] / size.height; row * size.height < (i[-2] + 1) * x.shape[-2]; ++row) {
      for (int64_t column = i[-1] * x.shape[-1] / size.width; column * size.width < (i[-1] + 1) * x.shape[-1]; ++column)
        pixels.push_back(x(with(with(i, -2, row), -1, column)));
    }
    return average(pixels);
  });
}

/// For [N, 2 groups x channels, pixels].
Reference normalized_in_groups(const References& x) {
  const Shape& shape = x[0].shape;
  const Reference rows{{shape[0], 2, shape[1] / 2 * shape[2]}, x[0].data}, means = reduced(rows, 2, true, average);
  const Reference variances =
      reduced(tabulate(rows.shape, [&](const Index& i) { return std::pow(rows(i) - means(i), 2); }), 2, true, average);
  return tabulate(shape, [&](const Index& i) {
    const Index row{i[0], i[1] / (shape[1] / 2), 0};
    const double y = (x[0](i) - means(row)) / std::sqrt(variances(row) + 0.01);
    return x.size() > 1 ? y * x[1].data[i[1]] + x[2].data[i[1]] : y;
  });
}

Reference rotated(const References& x, bool interleaved) {
  const int64_t half = x[0].shape.back() / 2;
  return tabulate(x[0].shape, [&](const Index& i) {
    const int64_t pair = interleaved ? i[-1] / 2 : i[-1] % half, first = interleaved ? 2 * pair : pair;
    const double angle = x[1].data[i[-2]] * std::pow(100.0, -static_cast<double>(pair) / static_cast<double>(half));
    const double a = x[0](with(i, -1, first)), b = x[0](with(i, -1, first + (interleaved ? 1 : half)));
    return i[-1] == first ? a * std::cos(angle) - b * std::sin(angle) : a * std::sin(angle) + b * std::cos(angle);
  });
}

void add_network_rows(std::vector<OpRow>& table) {
  const Tensor matrix = ones({2, 3}), labels = zeros({2}, DType::i64), image = ones({1, 2, 3, 3});
  const auto smoothed = OP(cross_entropy(x[0], x[1], {.ignore_index = 1, .weight = x[2], .label_smoothing = 0.25}));
  table.push_back(
      {"cross_entropy with weights and smoothing",
       smoothed,
       smoothed_cross_entropy,
       {{in({5, 3}), in({5}, 3), in({3})}, {in({0, 3}), in({0}, 3), in({3})}, {in({300, 67}), in({300}, 67), in({67})}},
       Gives::real,
       {BAD(cross_entropy(matrix, labels, {.weight = ones({2})}), "weight of [3]", "f32[2]"),
        BAD(cross_entropy(matrix, labels, {.label_smoothing = 2}), "label_smoothing", "is 2"),
        BAD(cross_entropy(matrix, labels + 3, {.weight = ones({3})}), "index 3")},
       0.2,
       2});
  auto against_probabilities = [](const Tensors& x) {
    const Tensor target = is_floating(x[1].dtype()) ? x[1] : x[1].to(DType::f32);
    return cross_entropy(x[0], target, {.weight = x[2], .label_smoothing = 0.25});
  };
  table.push_back({"cross_entropy of probabilities",
                   against_probabilities,
                   smoothed_cross_entropy,
                   {{in({4, 3}), in({4, 3}), in({3})}, {in({300, 67}), in({300, 67}), in({67})}},
                   Gives::real,
                   {BAD(cross_entropy(matrix, ones({3})), "probabilities", "f32[3]")},
                   0.2,
                   2});

  const auto images = each({{1, 2, 2, 3}, {2, 7, 4}, {0, 2, 3, 3}, {1, 1, 1}, {1, 1, 4, 6}, {4, 30, 18, 17}});
  const std::vector bad_sizes{BAD(interpolate(matrix, 2), "[N, C, H, W]"),
                              BAD(interpolate(image, {2, 0}), "width", "is 0")};
  table.push_back({"interpolate nearest", OP(interpolate(x[0], {4, 5})), IS(resized(x[0], {4, 5}, false)), images,
                   Gives::floating, bad_sizes});
  table.push_back({"interpolate bilinear", OP(interpolate(x[0], {4, 5}, Interpolation::bilinear)),
                   IS(resized(x[0], {4, 5}, true)), images, Gives::floating});
  for (const Size2d size : {Size2d(1), Size2d(2, 3)}) {
    table.push_back({"adaptive_avg_pool2d to " + std::to_string(size.width),
                     OP(adaptive_avg_pool2d(x[0], size)),
                     IS(adaptively_pooled(x[0], size)),
                     images,
                     Gives::floating,
                     {BAD(adaptive_avg_pool2d(image, 0), "height", "is 0")}});
  }
  table.push_back(
      {"group_norm",
       OP(group_norm(x[0], 2, if_given(x, 1), if_given(x, 2), {.eps = 0.01})),
       normalized_in_groups,
       {{in({2, 4, 3}), in({4}), in({4})},
        {in({1, 2, 5})},
        {in({0, 2, 3}), in({2}), in({2})},
        {in({9, 6, 701}), in({6}), in({6})}},
       Gives::floating,
       {BAD(group_norm(image, 3), "2 channels", "3 groups"), BAD(group_norm(image, 1, ones({3})), "weight of [2]"),
        BAD(group_norm(ones({3}), 1), "[N, C, ...]")}});
  for (const bool interleaved : {false, true}) {
    table.push_back(
        {interleaved ? "rotary interleaved" : "rotary in halves",
         OP(rotary(x[0], x[1], {100, interleaved})),
         IS(rotated(x, interleaved)),
         {{in({2, 3, 4}), in({3}, 50)},
          {in({0, 2}), in({0}, 50)},
          {in({1, 6}), in({1}, 50)},
          {in({5, 101, 66}), in({101}, 50)}},
         Gives::floating,
         {BAD(rotary(matrix, labels), "even", "f32[2, 3]"), BAD(rotary(ones({3, 2}), labels), "i64[2]", "f32[3, 2]"),
          BAD(rotary(ones({2, 2}), labels.to(DType::bf16)), "too few digits"),
          BAD(rotary(ones({2, 2}), labels, {.base = 0}), "base")}});
  }
}

/// These differentiate f(x)[i] = sin(x[i]) x[0], and its sum.
void add_derivative_rows(std::vector<OpRow>& table) {
  auto f = [](const Tensor& x) { return sin(x) * slice(x, 0, 0, 1); };
  auto first = [](const Values& x, int64_t i, int64_t j) {
    return (i == j ? std::cos(x[i]) * x[0] : 0) + (j == 0 ? std::sin(x[i]) : 0);
  };
  auto second = [](const Values& x, int64_t i, int64_t j) {
    return (i == j ? -std::sin(x[i]) * x[0] : 0) + (j == 0 ? std::cos(x[i]) : 0) + (i == 0 ? std::cos(x[j]) : 0);
  };
  const auto vectors = each({{3}, {0}, {1}, {21}});
  auto square_of = [](const Reference& x) { return Shape{x.shape[0], x.shape[0]}; };
  table.push_back({"jacobian",
                   rounded_once(OP(jacobian(f, x[0]))),
                   AT(square_of(x[0]), first(x[0].data, i[0], i[1])),
                   vectors,
                   Gives::floating,
                   {BAD(jacobian([](const Tensor& x) { return x > 0; }, ones({2})), "boolean[2]")}});
  table.push_back({"hessian",
                   rounded_once(OP(hessian([=](const Tensor& t) { return sum(f(t)); }, x[0]))),
                   AT(square_of(x[0]), second(x[0].data, i[0], i[1])),
                   vectors,
                   Gives::floating,
                   {BAD(hessian(f, ones({2})), "one value", "f32[2]")}});
  table.push_back({"jvp",
                   rounded_once(OP(jvp(f, x[0], x[1]).tangent)),
                   AT(x[0].shape, std::cos(x[0](i)) * x[0].data[0] * x[1](i) + std::sin(x[0](i)) * x[1].data[0]),
                   {{in({3}), in({3})}, {in({0}), in({0})}, {in({301}), in({301})}},
                   Gives::floating,
                   {BAD(jvp(f, ones({2}), ones({3})), "f32[3]", "f32[2]")}});
}

}  // namespace

void add_function_rows(std::vector<OpRow>& table) {
  add_arranging_rows(table);
  add_arithmetic_rows(table);
  add_network_rows(table);
  add_derivative_rows(table);
}
