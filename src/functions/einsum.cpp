// Einstein's notation. The operands are contracted two at a time, each time by one batched matrix product.
#include <algorithm>
#include <cmath>
#include <map>

#include "../autograd/ops/common.h"
#include "functions.h"

namespace mantissa {

using namespace detail;
using std::int64_t;

namespace {

bool has(const std::string& labels, char label) { return labels.find(label) != std::string::npos; }

/// A tensor with a label for each axis. The axes of "..." are labelled 1, 2, ... from the last, so that they broadcast.
struct Term {
  Tensor tensor;
  std::string labels;

  int64_t axis_of(char label) const { return static_cast<int64_t>(labels.find(label)); }
  int64_t size_of(char label) const { return tensor.size(axis_of(label)); }

  Tensor in_order(const std::string& wanted) const {
    Axes order;
    for (const char label : wanted) order.push_back(axis_of(label));
    return permute(tensor, order);
  }

  /// Sums over the labels that are not `needed`.
  void keep_only(const std::string& needed) {
    Axes summed;
    for (const char label : labels) {
      if (!has(needed, label)) summed.push_back(axis_of(label));
    }
    if (!summed.empty()) tensor = sum(tensor, summed);
    std::erase_if(labels, [&](char label) { return !has(needed, label); });
  }
};

class Einsum {
 public:
  Einsum(const std::string& equation, const std::vector<Tensor>& operands) : equation_(equation) {
    std::string compact = equation;
    std::erase(compact, ' ');
    const std::size_t arrow = compact.find("->");
    const std::string inputs = compact.substr(0, arrow);
    if (const auto count = std::ranges::count(inputs, ',') + 1; count != std::ssize(operands))
      refuse("it has ", count, " operands, but got ", operands.size());
    std::size_t start = 0;
    for (const Tensor& operand : operands) {
      const std::size_t comma = inputs.find(',', start);
      add_term(inputs.substr(start, comma - start), operand);
      start = comma + 1;
    }

    std::string once = "...";
    for (const auto& [label, size] : sizes_) {
      if (std::ranges::count(inputs, label) == 1) once += label;
    }
    result_ = labels_of(arrow == std::string::npos ? once : compact.substr(arrow + 2), most_dots_);
    for (const char label : result_) {
      if (!sizes_.contains(label)) refuse("no operand has the result's letter ", std::string(1, label));
      if (std::ranges::count(result_, label) > 1) refuse("the result has the letter ", std::string(1, label), " twice");
    }
  }

  Tensor run() {
    for (Term& term : terms_) drop_broadcast_axes(term);
    for (std::size_t i = 0; i < terms_.size(); ++i) terms_[i].keep_only(needed_besides(i, i));
    while (terms_.size() > 1) {
      const auto [first, second] = cheapest_pair();
      terms_[first] = contracted(terms_[first], terms_[second], needed_besides(first, second));
      terms_.erase(terms_.begin() + static_cast<std::ptrdiff_t>(second));
    }
    return terms_[0].in_order(result_);
  }

 private:
  template <class... Why>
  [[noreturn]] void refuse(const Why&... why) const {
    fail("einsum", "in \"", equation_, "\", ", why...);
  }

  /// The labels of some subscripts, in which "..." stands for `dots` axes.
  std::string labels_of(std::string subscripts, int64_t dots) const {
    const std::size_t ellipsis = subscripts.find("...");
    if (ellipsis != std::string::npos) subscripts.erase(ellipsis, 3);
    for (const char c : subscripts) {
      if (!((c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z')))
        refuse("subscripts must be letters, with at most one \"...\" among them, but one is ", subscripts);
    }
    for (int64_t i = 1; ellipsis != std::string::npos && i <= dots; ++i)
      subscripts.insert(ellipsis, 1, static_cast<char>(i));
    return subscripts;
  }

  void add_term(const std::string& subscripts, const Tensor& operand) {
    const Array& array = array_of(operand, "einsum");
    const int64_t dots = operand.dim() - std::ssize(labels_of(subscripts, 0));
    Term term{operand, labels_of(subscripts, dots)};
    if (term.labels.size() != array.rank())
      refuse("the subscripts \"", subscripts, "\" do not fit operand ", terms_.size(), ", ", array);
    most_dots_ = std::max(most_dots_, dots);
    for (std::size_t axis = 0; axis < array.rank(); ++axis) {
      const char label = term.labels[axis];
      const int64_t size = array.shape()[axis];
      int64_t& known = sizes_.try_emplace(label, size).first->second;
      if (size != term.size_of(label) || (size != known && size != 1 && known != 1)) {
        refuse(label >= 'A' ? std::string(1, label) : "an axis of \"...\"", " has the size ", size, " in operand ",
               terms_.size(), ", ", array, ", and elsewhere ", size != known ? known : term.size_of(label));
      }
      if (known == 1) known = size;
    }
    for (const char label : std::string(term.labels)) {  // a label that repeats takes a diagonal
      if (term.labels.find(label) == term.labels.rfind(label)) continue;
      const std::size_t first = term.labels.find(label), second = term.labels.rfind(label);
      term.tensor = diagonal(term.tensor, 0, static_cast<int64_t>(first), static_cast<int64_t>(second));
      term.labels.erase(second, 1).erase(first, 1) += label;
    }
    terms_.push_back(std::move(term));
  }

  /// A term is constant along an axis that broadcasts, so it has no need of that label.
  void drop_broadcast_axes(Term& term) const {
    for (const char label : std::string(term.labels)) {
      if (term.size_of(label) == sizes_.at(label)) continue;
      term.tensor = squeeze(term.tensor, term.axis_of(label));
      std::erase(term.labels, label);
    }
  }

  /// The labels of the result, and of all terms but two.
  std::string needed_besides(std::size_t first, std::size_t second) const {
    std::string needed = result_;
    for (std::size_t i = 0; i < terms_.size(); ++i) needed += i == first || i == second ? "" : terms_[i].labels;
    return needed;
  }

  /// The two terms whose product takes the fewest multiplications, among those that share a label if any do.
  std::pair<std::size_t, std::size_t> cheapest_pair() const {
    std::pair<std::size_t, std::size_t> best{0, 1};
    std::pair<bool, double> least{true, HUGE_VAL};
    for (std::size_t second = 1; second < terms_.size(); ++second) {
      for (std::size_t first = 0; first < second; ++first) {
        const std::string &a = terms_[first].labels, &b = terms_[second].labels;
        std::pair<bool, double> cost{a.find_first_of(b) == std::string::npos, 1};
        for (const auto& [label, size] : sizes_) cost.second *= has(a + b, label) ? static_cast<double>(size) : 1;
        if (cost < least) std::tie(least, best) = std::pair(cost, std::pair(first, second));
      }
    }
    return best;
  }

  /// [batch, rows, summed] times [batch, summed, columns], where each of those stands for a list of labels.
  Term contracted(const Term& a, const Term& b, const std::string& needed) const {
    std::string batch, rows, summed, columns;
    for (const char label : a.labels) (!has(b.labels, label) ? rows : has(needed, label) ? batch : summed) += label;
    for (const char label : b.labels) columns += has(a.labels, label) ? "" : std::string(1, label);
    auto shape_of = [&](const std::string& labels) {
      Shape shape;
      for (const char label : labels) shape.push_back(sizes_.at(label));
      return shape;
    };
    auto count = [&](const std::string& labels) { return checked_numel("einsum", shape_of(labels)); };
    const Tensor left = reshape(a.in_order(batch + rows + summed), {count(batch), count(rows), count(summed)});
    const Tensor right = reshape(b.in_order(batch + summed + columns), {count(batch), count(summed), count(columns)});
    const bool has_floats = is_floating(left.dtype()) || is_floating(right.dtype());  // which `matmul` needs
    const Tensor product = summed.empty() ? left * right
                           : has_floats   ? matmul(left, right)
                                          : sum(unsqueeze(left, -1) * unsqueeze(right, 1), 2);
    return {reshape(product, shape_of(batch + rows + columns)), batch + rows + columns};
  }

  const std::string& equation_;
  std::vector<Term> terms_;
  std::map<char, int64_t> sizes_;
  int64_t most_dots_ = 0;
  std::string result_;
};

}  // namespace

Tensor einsum(const std::string& equation, const std::vector<Tensor>& operands) {
  return Einsum(equation, operands).run();
}

}  // namespace mantissa
