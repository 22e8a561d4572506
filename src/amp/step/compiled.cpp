// A compiled step records the code of step.cpp, so the two cannot differ. With SGD and Adam the program is the whole
// step. LBFGS, an optimizer of the user's and a hook are host code that must run each time: then the program is
// `Step::differentiate`, and the rest runs as it does eagerly.
#include <algorithm>
#include <unordered_map>

#include "../../autograd/compile/replayer.h"
#include "../../autograd/ops/ops.h"
#include "step.h"

namespace mantissa {
namespace detail {

class StepProgram {
 public:
  using Function = std::function<Tensors(const Tensors&, std::int64_t)>;

  StepProgram(std::shared_ptr<PrecisionState> precision, amp::Optimizers optimizers, amp::StepOptions options,
              std::shared_ptr<Replayer> replayer)
      : precision_(std::move(precision)),
        optimizers_(std::move(optimizers)),
        options_(std::move(options)),
        replayer_(std::move(replayer)) {
    if (optimizers_.list_.empty() || std::ranges::count(optimizers_.list_, nullptr) > 0) fail(op, "got no optimizer");
  }

  amp::StepReport run(Arguments given, const Function& closure) {
    refuse_in_recording(op, "a step inside a function", "call the step itself");
    // `on_all_ranks` would do for one process too, but its std::function allocates, and a replay must not.
    if (!precision_->replicas) return announce_step(hold_and_step(given, closure));
    return on_all_ranks(*precision_, [&] { return hold_and_step(given, closure); });
  }

 private:
  static constexpr const char* op = "Precision::compile";

  amp::StepReport hold_and_step(Arguments given, const Function& closure) {
    require_no_way_back(given);
    // The closure may assign to the very handles that were passed, and the step needs their tensors until its end.
    Tensors arguments = std::move(room_for_arguments_);
    arguments.assign(given.begin(), given.end());
    amp::StepReport report = take_step(arguments, closure);
    arguments.clear();
    room_for_arguments_ = std::move(arguments);
    return report;
  }

  amp::StepReport take_step(const Tensors& arguments, const Function& closure) {
    if (observing()) {  // an observer needs the tape, and an eager step gives the same bits
      Step step(*precision_, optimizers_, options_);
      return step.run(
          [&] { return step.differentiate([&](std::int64_t index) { return closure(arguments, index); }); });
    }
    if (const LossScale* scale = precision_->loss_scale(); scale && thread_state().observer) {
      thread_state().observer->scales({}, scale->value(), scale->options().dynamic);
    }
    const Bookkeeping bookkeeping;
    is_whole_ = is_all_kernels(optimizers_.list_, options_);
    if (is_whole_ && !precision_->replicas) return replay({arguments, closure, nullptr});
    if (is_whole_) {
      amp::StepReport report;
      precision_->replicas->evaluate(*precision_, optimizers_.list_, options_, [&] {
        report = replay({arguments, closure, nullptr});
      });
      return report;
    }
    Step step(*precision_, optimizers_, options_);
    const Request request{arguments, closure, &step};
    return step.run([&] { return replay(request).gradients_; });
  }

  struct Request {
    Arguments arguments;
    const Function& closure;
    Step* step;  // that goes on after the program, unless that is the whole step
  };

  /// The lists of a program's results.
  enum List : std::uint8_t { figures, outputs, statistics };
  static std::array<Tensor*, 6> figures_of(amp::StepReport& report) {
    auto& [loss, scale, norm, saturated, others] = report.gradients_;
    return {&loss, &report.verdict_.loss_finite, &report.verdict_.applies, &scale, &norm, &saturated};
  }

  /// What the host has to do after each replay.
  struct Notes {
    /// A tensor outside the optimizers whose gradient adds up from step to step: an argument, or else `keeper`.
    struct Other {
      std::size_t argument;
      std::weak_ptr<TensorState> keeper;
    };
    std::vector<Other> others;  // their gradients are lent after the parameters'
    Tensors statistics;
    DType loss_dtype{};
    Fp8State::Seen fp8;  // the program keeps these tensors up to date
    std::function<bool(Program&)> meet_ranks;
  };

  template <class Visit>
  void for_each_parameter(const Visit& visit) const {
    for (const optim::Optimizer* optimizer : optimizers_.list_) std::ranges::for_each(optimizer->parameters(), visit);
  }

  void require_no_way_back(Arguments arguments) {
    auto refuse = [](const std::string& what, const Tensor& given) {
      fail(op, "cannot record the way back from an argument that is ", what, ", ", array_of(given),
           ": use it inside the closure, or pass its detach()");
    };
    leaves_.clear();
    for (const Tensor& given : arguments) {
      if (!given.defined() || !given.requires_grad()) continue;
      const TensorState& state = state_of(given);
      if (!state.entry->is_leaf()) refuse(text("the result of ", state.entry->name), given);
      leaves_.push_back(&state);
    }
    if (leaves_.empty()) return;
    std::ranges::sort(leaves_);
    for_each_parameter([&](const Tensor& parameter) {
      if (std::ranges::binary_search(leaves_, &state_of(parameter))) refuse("a parameter", parameter);
    });
  }

  /// All on the host that decides which kernels the step runs, besides tensors and modules.
  auto situation() const {
    std::uint64_t revisions = 0;
    for (const optim::Optimizer* optimizer : optimizers_.list_) revisions += OptimizerAccess::revision(*optimizer);
    const Fp8State::Seen* seen = precision_->fp8 && !is_whole_ ? &precision_->fp8->seen : nullptr;
    return std::tuple(revisions, precision_->mode, precision_->replicas.get(),
                      !options_.adjust_scale || precision_->shared_verdict.has_been_used(),
                      seen ? std::min(seen->evaluations, 2) : 0,
                      seen && !seen->repeats.empty() ? &state_of(seen->repeats.front().scale) : nullptr);
  }

  Traced trace(const Request& request, const Tensors& inputs) {
    std::optional<Step> whole;
    Step& step = request.step ? *request.step : whole.emplace(*precision_, optimizers_, options_);
    recorder()->guard(this, [this, then = situation()] { return situation() == then; });

    const auto notes = std::make_shared<Notes>();
    Tensors others;
    std::unordered_map<const TensorState*, std::size_t> places;
    for (std::size_t i = 0; i < inputs.size(); ++i) places.emplace(Access::state(inputs[i]).get(), i);
    const Scoped stores(step.store_other_, [&, born = next_entry_number()](const Keeper& keeper, Tensor gradient) {
      const auto argument = places.find(keeper.get());
      if (argument == places.end() && keeper->entry->number >= born)
        return store_gradient(keeper, std::move(gradient));  // the closure made it
      notes->others.push_back({argument != places.end() ? argument->second : inputs.size(), keeper});
      others.push_back(has_one_owner(gradient) ? std::move(gradient) : clone(gradient));
    });
    auto differentiate = [&] {
      return step.differentiate([&](std::int64_t index) {
        const UsersCode users;
        return request.closure(inputs, index);
      });
    };
    amp::StepReport report;
    try {
      report = whole ? step.run(differentiate) : Step::report(differentiate(), {});
    } catch (...) {
      for_each_parameter([](const Tensor& parameter) { parameter.zero_grad(); });
      throw;
    }

    if (precision_->replicas) notes->meet_ranks = precision_->replicas->end_recording();
    Traced traced{{{}, report.outputs(), {}}, {}, notes};
    for (const Tensor* figure : figures_of(report)) traced.results[figures].push_back(*figure);
    for_each_parameter(
        [&](const Tensor& parameter) { traced.lent.push_back(std::exchange(state_of(parameter).grad, {})); });
    traced.lent.insert(traced.lent.end(), others.begin(), others.end());
    if (whole) return traced;
    for (const auto& [statistic, value] : std::exchange(step.statistics_.values, {})) {
      notes->statistics.push_back(statistic);
      traced.results[statistics].push_back(value);
    }
    notes->loss_dtype = step.loss_dtype_;
    if (precision_->fp8) notes->fp8 = precision_->fp8->seen;
    return traced;
  }

  amp::StepReport replay(const Request& request) {
    for_each_parameter([](const Tensor& parameter) { parameter.zero_grad(); });
    const Device device = optimizers_.list_.front()->parameters().front().device();
    auto admits = [](Replayer::Replay& chosen) {
      const auto& meet_ranks = static_cast<const Notes*>(chosen.notes.get())->meet_ranks;
      return !meet_ranks || meet_ranks(chosen.program);
    };
    Results results;
    while (!results)  // the ranks may agree on other exchanges than those in this one's program
      results = replayer_->run(
          request.arguments, device, [&](const Tensors& inputs) { return trace(request, inputs); }, admits);
    const Notes& notes = *static_cast<const Notes*>(replayer_->latest().notes.get());

    const Tensor* gradient = replayer_->latest().lent.data();
    for_each_parameter([&](const Tensor& parameter) { state_of(parameter).grad = *gradient++; });
    for (const auto& [argument, weak] : notes.others) {
      const Keeper keeper =
          argument < request.arguments.size() ? Access::state(request.arguments[argument]) : weak.lock();
      if (keeper) store_gradient(keeper, *gradient);
      ++gradient;
    }
    if (Step* step = request.step) {
      step->statistics_.values.clear();
      for (std::size_t i = 0; i < notes.statistics.size(); ++i)
        step->statistics_.values.emplace_back(notes.statistics[i], (*results)[statistics][i]);
      step->loss_dtype_ = notes.loss_dtype;
      if (precision_->fp8) precision_->fp8->seen = notes.fp8;
    }

    amp::StepReport report;
    const Tensor* value = (*results)[figures].data();
    for (Tensor* figure : figures_of(report)) *figure = *value++;
    report.gradients_.outputs = {results, &(*results)[outputs]};
    return report;
  }

  std::shared_ptr<PrecisionState> precision_;
  amp::Optimizers optimizers_;
  amp::StepOptions options_;
  std::shared_ptr<Replayer> replayer_;
  bool is_whole_ = false;       // of the current step
  Tensors room_for_arguments_;  // these two are kept, so that a replay allocates nothing
  std::vector<const TensorState*> leaves_;
};

}  // namespace detail

detail::StepPrograms::StepPrograms(const amp::Precision& precision, const amp::Optimizers& optimizers,
                                   const amp::StepOptions& options)
    : step_(std::make_shared<detail::StepProgram>(detail::PrecisionAccess::state(precision), optimizers, options,
                                                  replayer_)) {}

amp::StepReport detail::StepPrograms::run(detail::Arguments arguments,
                                          const detail::StepProgram::Function& closure) const {
  return step_->run(arguments, closure);
}

}  // namespace mantissa
