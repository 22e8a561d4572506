#include "variable_log.h"

#include <algorithm>

#include "../../tensor/program/recorder.h"
#include "../tape.h"

namespace mantissa::detail {
namespace {

constinit thread_local VariableLog* open_log = nullptr;
constinit thread_local const Redirection* redirection = nullptr;
constinit std::atomic<std::uint64_t> logs_opened{0};

}  // namespace

constinit std::atomic<int> open_recordings{0};

void Handle::tell_recording(Use use) const noexcept {
  if (redirection && use == Use::made && state_) {
    const Scoped paused(redirection, nullptr);  // it makes handles of its own
    paused.previous()->redirect_(state_);
  }
  if (!open_log) return;
  try {
    open_log->hear(*this, use);
  } catch (const std::bad_alloc&) {
    open_log->is_complete_ = false;
  }
}

Redirection::Redirection(std::function<void(Handle::State&)> redirect) : redirect_(std::move(redirect)) {
  redirection = this;
  ++open_recordings;
}

Redirection::~Redirection() {
  redirection = nullptr;
  --open_recordings;
}

void Handle::end_variable() noexcept {
  const std::shared_ptr<Variable> variable = std::move(variable_.load()->self);
  variable->handle = nullptr;
}

const std::shared_ptr<Variable>& Variable::of(const Handle& handle, std::uint64_t made_in) {
  std::atomic<Variable*>& slot = handle.variable_;  // threads may record functions that read one model
  if (Variable* known = slot.load(); !known) {
    const auto made = std::make_shared<Variable>();
    *made = {&handle, made_in, false, made};
    if (!slot.compare_exchange_strong(known, made.get())) made->self = nullptr;
  }
  return slot.load()->self;
}

VariableLog::VariableLog()
    : first_entry(next_entry_number()), number_(++logs_opened), outer_(std::exchange(open_log, this)) {
  ++open_recordings;
}

void VariableLog::hear(const Handle& handle, Handle::Use use) {
  if (use == Handle::Use::assigned && !recorder()) {
    if (Variable* known = handle.variable_; known && known->made_in == number_) known->holds_state = true;
  }
  const bool is_users = thread_state().notes_variables && recorder();
  if (!is_users && use != Handle::Use::made) return;
  const std::shared_ptr<Variable>& variable = Variable::of(handle, use == Handle::Use::made ? number_ : 0);
  if (use == Handle::Use::made && is_users) made_.push_back(variable);
  if (variable->made_in == number_) return;

  auto found = line_of_.find(variable.get());
  if (found == line_of_.end()) {
    lines.push_back({variable, handle.state_, handle.state_ && handle.state_->entry, use == Handle::Use::read});
    found = line_of_.emplace(variable.get(), lines.size() - 1).first;
  }
  lines[found->second].is_assigned |= use == Handle::Use::assigned;
}

void VariableLog::close() noexcept {
  if (!std::exchange(is_open_, false)) return;
  open_log = outer_;
  --open_recordings;
  for (Line& line : lines) {
    if (line.is_assigned && line.variable->exists()) line.after = std::exchange(line.variable->state(), line.before);
  }
}

void VariableLog::require_complete() const {
  if (!is_complete_) throw std::bad_alloc();
}

bool VariableLog::has_new_variables() const {
  return std::ranges::any_of(
      made_, [](const auto& variable) { return variable->exists() && variable->state() && !variable->holds_state; });
}

}  // namespace mantissa::detail
