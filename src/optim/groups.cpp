// An optimizer's groups of parameters, and their learning rates.
#include <algorithm>

#include "../autograd/ops/creation.h"
#include "../autograd/ops/ops.h"
#include "../autograd/tape.h"
#include "../tensor/kernels.h"
#include "../tensor/program/recorder.h"
#include "checks.h"
#include "sharding.h"

namespace mantissa::optim {

using namespace detail;

Optimizer::Optimizer(const std::vector<Tensor>& parameters, double lr, std::string name) : name_(std::move(name)) {
  if (parameters.empty()) fail(name_, "got no parameters");
  add_group(parameters, {.lr = lr});
  steps_ = zeros({}, DType::f64);
}

std::size_t Optimizer::add_group(const std::vector<Tensor>& parameters, const GroupOptions& options) {
  Group added{parameters_.size(), parameters_.size() + parameters.size(), options, {}};
  if (!groups_.empty()) {
    check_group(options);
    added.options.lr = options.lr.value_or(lr());
  }
  require_at_least(name_, "lr", added.options.lr.value_or(0), 0);
  added.learning_rate = full({}, added.options.lr.value_or(0), DType::f64);

  std::map<const void*, std::size_t> indices;  // of the new parameters, which join the others once all have passed
  for (const Tensor& parameter : parameters) {
    const TensorState& state = state_of(parameter, name_.c_str());
    const std::size_t index = added.first + indices.size();
    if (!is_floating(parameter.dtype()))
      fail(name_, "parameter ", index, " is ", state.array, ", which is not floating");
    if (state.entry && !state.entry->is_leaf()) {
      fail(name_, "parameter ", index, " is the result of ", state.entry->name,
           ", so it gets no gradient: wrap it in parameter()");
    }
    if (state.array.has_repeats()) fail(name_, "parameter ", index, " is an expanded view: wrap it in parameter()");
    const auto old = indices_.find(&state);
    const std::size_t first = (old != indices_.end() ? old : indices.emplace(&state, index).first)->second;
    if (first != index) fail(name_, "parameter ", index, " repeats parameter ", first);
  }
  indices_.merge(indices);
  parameters_.insert(parameters_.end(), parameters.begin(), parameters.end());
  state_.resize(parameters_.size());
  averaged_->parameters = parameters_.size();
  groups_.push_back(std::move(added));
  ++revision_;
  return groups_.size() - 1;
}

void Optimizer::set_schedule(Schedule schedule) {
  schedule_ = std::move(schedule);
  ++revision_;
}

const Optimizer::Group& Optimizer::group(std::size_t index) const {
  if (index >= groups_.size()) fail(name_, "there is no group ", index, " among ", groups_.size());
  return groups_[index];
}

const GroupOptions& Optimizer::group_options(std::size_t index) const { return group(index).options; }

std::size_t Optimizer::index_of(const Tensor& parameter) const {
  const auto found = indices_.find(&state_of(parameter, name_.c_str()));
  if (found == indices_.end()) fail(name_, "this ", array_of(parameter), " is not one of its parameters");
  return found->second;
}

std::size_t Optimizer::group_of(const Tensor& parameter) const {
  const std::size_t index = index_of(parameter);
  return std::ranges::partition_point(groups_, [&](const Group& g) { return g.last <= index; }) - groups_.begin();
}

double Optimizer::lr(std::size_t index) const {
  refuse_in_recording("lr", "reading the learning rate on the host", "pass it in as a tensor");
  return group(index).options.lr.value_or(0);
}

void Optimizer::set_lr(double lr, std::optional<std::size_t> index) {
  refuse_in_recording("set_lr", "a change of the learning rate", "call it between steps, or use set_schedule");
  require_at_least(name_, "lr", lr, 0);
  if (index) group(*index);  // which fails if there is none
  for (Group& g : index ? std::span(groups_).subspan(*index, 1) : std::span(groups_)) {
    g.learning_rate.fill_(lr);
    g.options.lr = lr;
  }
}

Tensor Optimizer::schedule_factor() const {
  if (!schedule_) return {};
  const Scoped modes(thread_state(), {.grad_enabled = false, .default_dtype = DType::f64, .notes_variables = true});
  const Tensor factor = schedule_(clone(steps_));
  if (!factor.defined() || factor.numel() != 1) fail(name_, "a schedule must return one value, but returned ", factor);
  return reshape(factor, {}).to(DType::f64).to(steps_.device());
}

double Optimizer::current_lr(std::size_t index) const { return lr(index) * (schedule_ ? schedule_factor().item() : 1); }

Tensor Optimizer::prepare() {
  if (averaged_->is_swapped) fail(name_, "the parameters hold the averages of an Ema: end the scope of swap_in first");
  if (sharding_ && !sharding_->owners->are_updating)
    fail(name_, "it is sharded, so it steps only through a Precision that has joined its World");
  for (const Tensor& parameter : parameters_) fit_remainder(parameter, sharding_.get());
  const Device device = parameters_.front().device();
  convert_in_place(steps_, DType::f64, device);
  for (const Group& g : groups_) convert_in_place(g.learning_rate, DType::f64, device);
  Tensor factor = schedule_factor();
  if (factor.defined()) {
    require("set_schedule", array_of(isfinite(factor) && factor >= 0),
            "a schedule counts from step 0, and its factor must be finite and not negative, but is ",
            &array_of(factor));
  }
  return factor;
}

}  // namespace mantissa::optim
