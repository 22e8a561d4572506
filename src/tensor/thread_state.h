// The modes that scope guards set. They are per thread, so ops resolve them before they launch a kernel.
#pragma once

#include <optional>
#include <utility>

#include "dtype.h"

namespace mantissa::detail {

class Observer;
class Place;
class Policy;
struct PendingStatistics;
struct Recording;

struct ThreadState {
  bool grad_enabled = true;
  std::optional<DType> default_dtype = {};  // overrides the process-wide default
  const Policy* policy = nullptr;
  Recording* recording = nullptr;           // set inside `recompute`
  PendingStatistics* statistics = nullptr;  // set inside a training step
  Place* place = nullptr;                   // the innermost module or named scope
  Observer* observer = nullptr;
  bool in_op = false;  // ops that run now are parts of another, or of backward
};

inline ThreadState& thread_state() {
  static constinit thread_local ThreadState state;
  return state;
}

/// Gives a variable another value until the end of the scope.
template <class T>
class Scoped {
 public:
  [[nodiscard]] Scoped(T& variable, std::type_identity_t<T> value)
      : variable_(variable), previous_(std::exchange(variable, std::move(value))) {}
  ~Scoped() { variable_ = std::move(previous_); }
  Scoped(const Scoped&) = delete;
  Scoped& operator=(const Scoped&) = delete;

  const T& previous() const { return previous_; }

 private:
  T& variable_;
  T previous_;
};

}  // namespace mantissa::detail
