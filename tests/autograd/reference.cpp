#include "reference.h"

#include <algorithm>

double Reference::operator()(const Index& index) const {
  int64_t offset = 0;
  const std::size_t extra = index.size() - shape.size();
  for (std::size_t i = 0; i < shape.size(); ++i) offset = offset * shape[i] + (shape[i] == 1 ? 0 : index[extra + i]);
  return data.at(offset);
}

Reference tabulate(const Shape& shape, const std::function<double(const Index&)>& value) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  Reference result{shape, Values(count)};
  Index index = shape;
  for (int64_t flat = 0; flat < count; ++flat) {
    int64_t rest = flat;
    for (std::size_t i = shape.size(); i-- > 0; rest /= shape[i]) index[i] = rest % shape[i];
    result.data[flat] = value(index);
  }
  return result;
}

Shape common_shape(const References& arrays) {
  std::vector<int64_t> reversed;
  for (const Reference& array : arrays) {
    const std::size_t rank = array.shape.size();
    reversed.resize(std::max(reversed.size(), rank), 1);
    for (std::size_t i = 0; i < rank; ++i) {
      if (reversed[i] == 1) reversed[i] = array.shape[rank - 1 - i];
    }
  }
  return std::vector(reversed.rbegin(), reversed.rend());
}

Index with(Index index, int64_t axis, int64_t value) {
  index[axis < 0 ? axis + index.size() : axis] = value;
  return index;
}

Values line(const Reference& x, const Index& index, int64_t axis) {
  Values result(x.shape[axis < 0 ? axis + x.shape.size() : axis]);
  for (std::size_t i = 0; i < result.size(); ++i) result[i] = x(with(index, axis, static_cast<int64_t>(i)));
  return result;
}

Reference reduced(const Reference& x, const Axes& axes, bool keepdim,
                  const std::function<double(const Values&)>& fold) {
  const auto rank = static_cast<int64_t>(x.shape.size());
  Shape kept = x.shape;
  Shape inner = x.shape;
  Shape dropped;
  for (int64_t i = 0; i < rank; ++i) {
    const bool reduces = axes.empty() || std::ranges::count(axes, i) + std::ranges::count(axes, i - rank) > 0;
    (reduces ? kept : inner)[i] = 1;
    if (!reduces) dropped.push_back(x.shape[i]);
  }
  Reference result = tabulate(kept, [&](const Index& outer) {
    return fold(tabulate(inner, [&](Index index) {
                  for (int64_t i = 0; i < rank; ++i) index[i] += outer[i];
                  return x(index);
                }).data);
  });
  if (!keepdim) result.shape = dropped;
  return result;
}

double total(const Values& list) {
  long double sum = 0;
  for (const double value : list) sum += value;
  return static_cast<double>(sum);
}

double average(const Values& list) { return total(list) / static_cast<double>(list.size()); }

double log_sum_exp(const Values& list) {
  long double sum = 0;
  for (const double value : list) sum += std::exp(static_cast<long double>(value));
  return static_cast<double>(std::log(sum));
}
