// Rows for the reductions, and for the ops along one axis.
#include <algorithm>
#include <numeric>

#include "op_table.h"

namespace {

using Reduce = std::function<Tensor(const Tensor&, const Axes&, bool)>;

void add_reduction(std::vector<OpRow>& table, const std::string& name, const Reduce& op,
                   const std::function<double(const Values&)>& fold, Gives gives, bool takes_empty) {
  for (const Axes& axes : {Axes{}, Axes{0}, Axes{-1}, Axes{0, 2}, Axes{1}}) {
    const bool keepdim = axes == Axes{0} || axes.size() == 2;
    OpRow row{name + " over " + to_string(axes), OP(op(x[0], axes, keepdim)), IS(reduced(x[0], axes, keepdim, fold)),
              each({{2, 3, 2}, {5, 7, 19}, {3, 40, 301}}), gives};
    if (takes_empty || axes.size() == 1)
      row.cases.insert(row.cases.begin(), {in(axes == Axes{0} ? Shape{2, 0, 3} : Shape{0, 2, 3})});
    if (takes_empty) row.cases.insert(row.cases.begin(), {in({2, 0, 0})});
    if (axes.empty()) row.cases.insert(row.cases.begin(), {in({})});
    row.bad = {BAD(op(ones({2, 3}), 2, false), "axis 2", "[-2, 1]"), BAD(op(ones({2, 3}), {1, -1}, false), "twice")};
    if (!takes_empty) row.bad.push_back(BAD(op(ones({2, 0}), 1, false), "empty", "f32[2, 0]"));
    table.push_back(row);
  }
}

double squares_about(const Values& list, double centre) {
  Values squares = list;
  for (double& value : squares) value = (value - centre) * (value - centre);
  return total(squares);
}

double place_of_rank(const Values& list, int64_t rank, bool largest) {
  std::vector<int> order(list.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) { return largest ? list[a] > list[b] : list[a] < list[b]; });
  return order[rank];
}

}  // namespace

#define REDUCTION(name, gives, takes_empty, ...)                                                            \
  add_reduction(                                                                                            \
      table, #name, [](const Tensor& x, const Axes& axes, bool keepdim) { return name(x, axes, keepdim); }, \
      [](const Values& v) -> double { return __VA_ARGS__; }, Gives::gives, takes_empty)

void add_reduction_rows(std::vector<OpRow>& table) {
  REDUCTION(sum, counted, true, total(v));
  REDUCTION(mean, real, true, average(v));
  REDUCTION(max, same, false, std::ranges::max(v));
  REDUCTION(min, same, false, std::ranges::min(v));
  REDUCTION(argmax, index, false, static_cast<double>(std::ranges::max_element(v) - v.begin()));
  REDUCTION(argmin, index, false, static_cast<double>(std::ranges::min_element(v) - v.begin()));
  REDUCTION(any, boolean, true, std::ranges::count(v, 0.0) < std::ssize(v));
  REDUCTION(all, boolean, true, std::ranges::count(v, 0.0) == 0);
  for (const double p : {2.0, 3.0}) {
    auto powers = [p](Values v) {
      for (double& value : v) value = std::pow(std::abs(value), p);
      return std::pow(total(v), 1 / p);
    };
    add_reduction(
        table, "norm", [p](const Tensor& x, const Axes& axes, bool keepdim) { return norm(x, p, axes, keepdim); },
        powers, Gives::real, true);
  }
  REDUCTION(logsumexp, real, true, log_sum_exp(v));
  add_reduction(
      table, "var", [](const Tensor& x, const Axes& axes, bool keepdim) { return var(x, axes, {.keepdim = keepdim}); },
      [](const Values& v) { return squares_about(v, average(v)) / std::max(static_cast<double>(v.size()) - 1, 0.0); },
      Gives::real, true);

  for (const int64_t axis : {-1, 0}) {
    const std::string along = " along " + std::to_string(axis);
    const auto cases = each({{3}, {3, 2, 4}, {3, 0, 4}, {17, 33}, {30, 40, 32}});
    auto add = [&](const std::string& name, Tensor (*op)(Tensor, int64_t), const auto& reference, Gives gives) {
      table.push_back({name + along, OP(op(x[0], axis)), reference, cases, gives, {BAD(op(ones({2}), 1), "axis 1")}});
      table.back().cases.insert(table.back().cases.begin(), {in({0})});
    };
    add("softmax", softmax, AT(x[0].shape, std::exp(x[0](i) - log_sum_exp(line(x[0], i, axis)))), Gives::real);
    add("log_softmax", log_softmax, AT(x[0].shape, x[0](i) - log_sum_exp(line(x[0], i, axis))), Gives::real);
    auto up_to = [axis](Values list, const Index& i) {
      list.resize(1 + (axis == 0 ? i[0] : i.back()));
      return total(list);
    };
    add("cumsum", cumsum, AT(x[0].shape, up_to(line(x[0], i, axis), i)), Gives::counted);

    const bool largest = axis == -1;
    auto place = [=](const Reference& x, const Index& i) {
      return place_of_rank(line(x, i, axis), largest ? i.back() : i[0], largest);
    };
    table.push_back({"topk values" + along,
                     OP(topk(x[0], 2, axis, largest).values),
                     AT(with(x[0].shape, axis, 2), x[0](with(i, axis, static_cast<int64_t>(place(x[0], i))))),
                     cases,
                     Gives::same,
                     {BAD(topk(ones({3}), 4), "4 values", "f32[3]")}});
    table.push_back({"topk indices" + along,
                     OP(topk(x[0], 3, axis, largest).indices),
                     AT(with(x[0].shape, axis, 3), place(x[0], i)),
                     cases,
                     Gives::index,
                     {BAD(topk(ones({3}), -1), "-1")}});
  }
}
