#include "replayer.h"

#include <algorithm>

#include "../../tensor/kernels.h"

namespace mantissa {
namespace detail {
namespace {

using Replay = Replayer::Replay;

/// Whether a result that was handed out has been dropped, unchanged but for its values.
bool is_free(const Tensor& tensor) {
  return !tensor.defined() || (has_one_owner(tensor) && !array_of(tensor).storage()->is_weight);
}

bool are_free(const Results& results) {
  return results.use_count() == 1 &&
         std::ranges::all_of(*results, [](const Tensors& list) { return std::ranges::all_of(list, is_free); });
}

bool are_alike(const Policy* a, const Policy* b) {
  if (!a || !b) return a == b;
  return a->is_like(*b) && (a->keep && b->keep ? a->keep->names == b->keep->names : a->keep == b->keep);
}

/// A lent tensor that someone still holds moves out of the workspace, with all its views.
void reclaim(Replay& replay) {
  for (Tensor& tensor : replay.lent) {
    if (is_free(tensor)) continue;
    array_of(tensor).storage()->borrow(clone(array_of(tensor)).storage());
    tensor = {};
  }
}

Results make_results(const Replay& replay) {
  auto lists = std::make_shared<std::vector<Tensors>>();
  const Value* value = replay.program.code().results.data();
  for (const std::size_t count : replay.result_counts) {
    for (Tensor& tensor : lists->emplace_back(count)) {
      const Array& view = value++->view;
      if (view.defined()) tensor = wrap(Array(view.shape(), view.dtype(), view.device()));
    }
  }
  return lists;
}

bool has_small_results(const Replay& replay) {
  const std::vector<Value>& all = replay.program.code().results;
  return std::all_of(all.begin(), all.end() - std::ssize(replay.lent),
                     [](const Value& value) { return value.view.bytes() <= 1 << 16; });
}

/// A loop that keeps each result while it asks for the next goes back and forth between two sets of tensors.
constexpr std::size_t most_spare_results = 3;

Results copy_results(Replay& replay) {
  std::vector<Results>& spare = replay.spare_results;
  auto found = std::ranges::find_if(spare, are_free);
  if (found == spare.end()) {
    if (spare.size() == most_spare_results) spare.erase(spare.begin());
    found = spare.insert(spare.end(), make_results(replay));
  }
  const Value* value = replay.program.code().results.data();
  for (const Tensors& list : **found) {
    for (const Tensor& tensor : list) {
      if (const Array& view = value++->view; view.defined()) copy_into(array_of(tensor), view);
    }
  }
  return *found;
}

}  // namespace

bool Replay::is_for(Arguments given) const {
  auto is_like = [](const Tensor& tensor, const Argument& known) {
    if (!tensor.defined()) return !known.dtype;
    const Array& array = array_of(tensor);
    return array.dtype() == known.dtype && array.shape() == known.shape && array.strides() == known.strides &&
           array.device() == known.device && tensor.requires_grad() == known.requires_grad &&
           array.storage()->is_excluded == known.is_excluded;
  };
  const ThreadState& now = thread_state();
  return std::ranges::equal(given, arguments, is_like) && now.grad_enabled == grad_enabled &&
         default_dtype() == dtype && are_alike(now.policy, policy.get());
}

bool Replay::suits(Arguments given) const {
  return is_for(given) && !program.is_stale() && variables.suit() && program.guards_hold();
}

/// A recording sees each argument as a leaf of its own, which would give wrong derivatives for one that is not.
void Replayer::require_independent(Arguments arguments, const Program& program) {
  leaves_.clear();
  for (const Tensor& given : arguments) {
    if (given.defined() && given.requires_grad()) leaves_.push_back(&state_of(given));
  }
  std::ranges::sort(leaves_);
  for (std::size_t i = 0; i < leaves_.size(); ++i) {
    const TensorState& state = *leaves_[i];
    if (state.entry->is_leaf() && !program.uses(*state.array.storage()) && (i == 0 || leaves_[i - 1] != &state))
      continue;
    fail("compile", "cannot record a gradient with an argument that ",
         state.entry->is_leaf() ? "the function also has in another way" : "has a history", ", ", state.array,
         ": compute it inside, or pass its detach().requires_grad_()");
  }
}

void Replayer::warn_if_never_replayed() {
  constexpr std::int64_t many = 8;
  if (++recordings_for_variables_ != many) return;
  warn(text("compile: the function has been recorded again for each of the last ", many,
            " calls, which is slow. It adds tensors to a container or swaps two, or a variable that it reads holds "
            "another tensor "
            "each time: pass that as an argument, and return what is to be kept"));
}

void Replayer::record(Arguments arguments, std::optional<Device> device,
                      const std::function<Traced(const Tensors&)>& function) {
  Recorder recording(device);
  std::vector<Replay::Argument> known;
  Tensors inputs;  // they outlive the making of the program, which takes storage that is gone for a mistake
  Traced traced;
  VariableLog log;
  try {
    const Scoped records(recorder(), &recording);
    for (const Tensor& given : arguments) {
      known.push_back(given.defined()
                          ? Replay::Argument{given.shape(), given.strides(), given.dtype(), given.device(),
                                             given.requires_grad(), array_of(given).storage()->is_excluded, false}
                          : Replay::Argument{});
      inputs.push_back(given.defined() ? wrap(recording.input(array_of(given))).requires_grad_(given.requires_grad())
                                       : given);
    }
    traced = function(inputs);
    log.require_complete();
  } catch (...) {
    log.close();
    log.lines.clear();
    recording.release();
    throw;
  }
  log.close();
  for (std::size_t i = 0; i < inputs.size(); ++i)
    known[i].ends_requiring_grad = inputs[i].defined() && inputs[i].requires_grad();

  // Of the results and the stored tensors, only their places in the program are kept.
  std::vector<std::size_t> counts;
  auto add_results = [&](const Tensors& list) {
    for (const Tensor& tensor : list) recording.add_result(tensor.defined() ? array_of(tensor) : Array());
    counts.push_back(list.size());
  };
  std::ranges::for_each(std::exchange(traced.results, {}), add_results);
  Variables variables(log, inputs, recording);
  add_results(std::exchange(traced.lent, {}));
  if (log.has_new_variables()) variables.expire();
  recording.release();

  std::list<Replay> made;  // it joins the others only when it is whole, in case memory runs out
  Replay& replay = made.emplace_front(std::move(recording), std::move(variables));
  replay.arguments = std::move(known);
  replay.notes = std::move(traced.notes);
  replay.lent.resize(counts.back());
  replay.result_counts.assign(counts.begin(), counts.end() - 1);
  while (has_small_results(replay) && replay.spare_results.size() < most_spare_results)
    replay.spare_results.push_back(make_results(replay));
  replays_.splice(replays_.begin(), made);
  ++recordings_;
}

void Replayer::lend(Replay& replay) const {
  const Code& code = replay.program.code();
  const Value* value = code.results.data() + code.results.size() - replay.lent.size();
  for (Tensor& tensor : replay.lent) {
    const auto& [view, buffer] = *value++;
    if (!view.defined() || tensor.defined()) continue;
    const auto owner =
        code.buffers[buffer].home == Home::outside ? code.buffers[buffer].original.lock() : workspace_.storage();
    tensor = wrap(Array(std::make_shared<Storage>(view.data(), view.bytes(), view.device(), owner), view.dtype())
                      .reshaped(view.shape()));
  }
}

Results Replayer::run(Arguments arguments, std::optional<Device> device,
                      const std::function<Traced(const Tensors&)>& function, const Gate& gate) {
  if (!replays_.empty()) reclaim(replays_.front());
  const auto found = std::ranges::find_if(replays_, [&](const Replay& replay) { return replay.suits(arguments); });
  if (found != replays_.begin() && !has_small_results(replays_.front())) replays_.front().spare_results.clear();
  if (found != replays_.end() && found->is_confirmed) {
    recordings_for_variables_ = 0;
    replays_.splice(replays_.begin(), replays_, found);
    return play(replays_.front(), arguments, gate);
  }
  const Tensors given(arguments.begin(), arguments.end());  // the function may change the vector that they are in
  const bool is_for_variables =
      !replays_.empty() && replays_.front().is_for(given) && !replays_.front().variables.suit();
  const bool is_second_look = found != replays_.end();
  if (is_second_look) {
    replays_.splice(replays_.begin(), replays_, found);
  } else {
    std::erase_if(replays_,
                  [](const Replay& replay) { return replay.program.is_stale() || replay.variables.are_stale(); });
  }
  record(given, device, function);
  if (is_second_look ? !confirm() : is_for_variables) warn_if_never_replayed();
  if (replays_.size() > most_programs) replays_.pop_back();
  return play(replays_.front(), given, gate);
}

// No handle hears of it when two vectors swap their buffers, or when an index moves on. So a program that assigns
// variables is trusted only once a second recording has met the same handles. One of the two programs is dropped.
bool Replayer::confirm() {
  const auto first = std::next(replays_.begin());
  first->is_confirmed = first->variables.are_those_of(replays_.front().variables) && !first->program.is_stale();
  if (!first->is_confirmed) {
    replays_.erase(first);
    return false;
  }
  replays_.pop_front();
  --recordings_;
  return true;
}

Results Replayer::play(Replay& replay, Arguments arguments, const Gate& gate) {
  const Code& code = replay.program.code();
  if (replay.differentiates) require_independent(arguments, replay.program);
  backend(code.device).poll();
  if (replay.program.plan_scratch()) replay.lent.assign(replay.lent.size(), {});
  if (!workspace_.defined() || workspace_.device() != code.device || workspace_.bytes() < code.workspace_bytes) {
    for (Replay& each : replays_) each.lent.assign(each.lent.size(), {});
    workspace_ = {};
    workspace_ = Array({code.workspace_bytes}, DType::u8, code.device);
  }
  inputs_.clear();
  for (const Tensor& given : arguments) {
    if (!given.defined()) continue;
    require_memory("compile", array_of(given));
    inputs_.push_back(&array_of(given));
  }
  replay.variables.add_inputs(inputs_);
  // The passes allow for arguments that overlap, but backward's check of saved values and carried state do not.
  const bool checks_overlap = replay.differentiates || replay.variables.are_carried();
  if (const Array* input = checks_overlap ? replay.program.overwritten_input(inputs_) : nullptr) {
    fail("compile", "the function has the memory of the ", *input,
         " in two ways, and writes it through one while it still needs the other: pass a clone, or assign a new tensor "
         "in place of the write");
  }
  replay.program.bind(workspace_);
  if (gate && !gate(replay)) return nullptr;
  replay.program.run(inputs_);
  lend(replay);
  Results results = copy_results(replay);
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const Replay::Argument& known = replay.arguments[i];
    if (known.ends_requiring_grad != known.requires_grad) arguments[i].requires_grad_(known.ends_requiring_grad);
  }
  replay.variables.assign(code, arguments, inputs_);
  return results;
}

const Replay& Replayer::latest() const {
  if (replays_.empty()) fail("listing", "there is no program yet: call the function first");
  return replays_.front();
}

}  // namespace detail

using namespace detail;

Programs::Programs() : replayer_(std::make_shared<Replayer>()) {}

std::string Programs::listing(const ListingOptions& options) const {
  const std::lock_guard lock(replayer_->mutex);
  const Program& program = replayer_->latest().program;
  return to_string(options.optimized ? program.code() : program.as_recorded());
}

std::int64_t Programs::recordings() const { return replayer_->recordings(); }

std::shared_ptr<const Tensors> Programs::run(Arguments arguments,
                                             const std::function<Tensors(const Tensors&)>& function) const {
  Place place;  // so that a replay and a plain call count their ops alike
  const AtPlace here(&place);
  // Inside another recording it becomes part of that, and a step or a recomputed block needs its ops on the tape.
  if (recorder() || thread_state().statistics || thread_state().block_run) {
    return std::make_shared<Tensors>(function({arguments.begin(), arguments.end()}));
  }
  if (observing()) {
    auto results = std::make_shared<Tensors>(function({arguments.begin(), arguments.end()}));
    for (Tensor& result : *results) result = result.defined() ? wrap(clone(array_of(result))) : result;
    return results;
  }
  const ObservedBy nobody(nullptr);
  const std::lock_guard lock(replayer_->mutex);
  const Results results = replayer_->run(arguments, {}, [&](const Tensors& inputs) {
    const UsersCode users;
    return Traced{{function(inputs)}};
  });
  return {results, results->data()};
}

}  // namespace mantissa
