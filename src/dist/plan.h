// What the ranks exchange in one evaluation. Each says what it needs, and all then follow the largest of each entry. So
// they make the same collective calls in the same order, whatever each one's closure has done.
#pragma once

#include <vector>

#include "ranks.h"

namespace mantissa::detail {

struct Plan {
  enum Flag : std::uint8_t { has_loss, needs_whole_gradients, draws_on_device, flag_count };

  std::vector<int> flags = std::vector<int>(flag_count);
  std::vector<int> turns = {};    ///< in which each parameter's gradient becomes complete, from 1 on, or 0 for none
  std::vector<int> pending = {};  ///< whether each buffer has a new statistic, which waits for the step's verdict
  std::vector<int> written = {};  ///< or has been written
  std::vector<int> amaxes = {};   ///< whether each of FP8's weights has them

  /// All the entries in one list.
  std::vector<int> entries() const {
    std::vector<int> all;
    for (const auto* list : {&flags, &turns, &pending, &written, &amaxes})
      all.insert(all.end(), list->begin(), list->end());
    return all;
  }
  /// Takes the larger of each entry and that in such a list.
  void include(const std::vector<int>& others) {
    auto other = others.begin();
    for (auto* list : {&flags, &turns, &pending, &written, &amaxes}) {
      for (int& entry : *list) entry = std::max(entry, *other++);
    }
  }
  std::uint64_t signature() const {
    Signature all;
    for (const int entry : entries()) all.add(entry);
    return all.value;
  }
  bool operator==(const Plan&) const = default;
};

}  // namespace mantissa::detail
