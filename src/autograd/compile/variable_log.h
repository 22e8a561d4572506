// A function's variables are the Tensor handles that outlive its call: those that it captures, a module's members, and
// so on. While the function is recorded, a log hears from each handle that it makes, reads or assigns.
#pragma once

#include <functional>
#include <unordered_map>
#include <vector>

#include "../../tensor/thread_state.h"
#include "../handle.h"

namespace mantissa::detail {

/// The way to a handle, which shows when that has been destroyed.
struct Variable {
  /// The handle's own, which is made at the first use.
  static const std::shared_ptr<Variable>& of(const Handle& handle, std::uint64_t made_in = 0);

  bool exists() const { return handle != nullptr; }
  Handle::State& state() const { return handle->state_; }

  const Handle* handle = nullptr;
  std::uint64_t made_in = 0;            // the number of the recording during which the handle was made, if any
  bool holds_state = false;             // the library has filled it in an `Unrecorded` scope, once and for all
  std::shared_ptr<Variable> self = {};  // the handle's share of the ownership
};

class VariableLog {
 public:
  /// What the function did with a handle that is older than the recording.
  struct Line {
    std::shared_ptr<Variable> variable;
    Handle::State before;
    bool wanted_grad;  // when it was first met
    bool is_read;      // before any assignment
    bool is_assigned = false;
    Handle::State after = {};
  };

  /// Listens to the handles of this thread until `close`.
  VariableLog();
  ~VariableLog() { close(); }
  VariableLog(const VariableLog&) = delete;
  VariableLog& operator=(const VariableLog&) = delete;

  /// Undoes the assignments, whose tensors have no values yet, and keeps them as the lines' `after`.
  void close() noexcept;
  /// Throws if memory ran out for a line, which a handle could not do.
  void require_complete() const;
  /// Whether a handle that the function made still holds a tensor, as after `push_back` on a vector from outside.
  bool has_new_variables() const;

  std::vector<Line> lines;
  const std::uint64_t first_entry;  // entries on the tape with a lower number are older than the recording

 private:
  friend class Handle;
  void hear(const Handle& handle, Handle::Use use);

  const std::uint64_t number_;
  VariableLog* outer_;
  std::unordered_map<const Variable*, std::size_t> line_of_;
  std::vector<std::shared_ptr<Variable>> made_;
  bool is_open_ = true, is_complete_ = true;
};

/// The other listener to handles. While it lasts, `redirect` may point each new one of this thread to another tensor.
class Redirection {
 public:
  [[nodiscard]] explicit Redirection(std::function<void(Handle::State&)> redirect);
  ~Redirection();
  Redirection(const Redirection&) = delete;
  Redirection& operator=(const Redirection&) = delete;

 private:
  friend class Handle;
  std::function<void(Handle::State&)> redirect_;  // which must not throw
};

}  // namespace mantissa::detail
