#pragma once

#include <map>
#include <utility>

#include "tensor.h"

namespace mantissa {

/// Named tensors, in the order in which they were added.
class StateDict {
 public:
  using value_type = std::pair<std::string, Tensor>;

  StateDict() = default;
  StateDict(std::initializer_list<value_type> items);

  /// Adds a tensor, or replaces the one with that name.
  void set(const std::string& name, const Tensor& tensor);
  /// Removes a tensor, and says whether there was one.
  bool erase(const std::string& name);
  /// The tensor with that name. If there is none, the error lists the names.
  const Tensor& at(const std::string& name) const;
  bool contains(const std::string& name) const { return places_.contains(name); }
  std::size_t size() const { return items_.size(); }
  bool empty() const { return items_.empty(); }
  auto begin() const { return items_.begin(); }
  auto end() const { return items_.end(); }

 private:
  std::vector<value_type> items_;
  std::map<std::string, std::size_t> places_;
};

namespace detail {
/// Fails, naming every missing, extra and misshapen key, unless `given` has exactly the keys and shapes of `wanted`.
void require_same_keys(const char* op, const StateDict& wanted, const StateDict& given);
}  // namespace detail

}  // namespace mantissa
