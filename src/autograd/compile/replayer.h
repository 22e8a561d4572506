// Keeps the programs of one compiled function, chooses among them, and hands out their results as tensors.
#pragma once

#include <list>
#include <mutex>

#include "../../tensor/program/program.h"
#include "../policy/op_scope.h"
#include "compile.h"
#include "variables.h"

namespace mantissa::detail {

using Tensors = std::vector<Tensor>;
/// Lists of tensors, each in memory of its own.
using Results = std::shared_ptr<const std::vector<Tensors>>;

/// What a function gives while it is recorded.
struct Traced {
  std::vector<Tensors> results = {};
  /// Results that are too large to copy, and are usually dropped before the next call: the gradients.
  Tensors lent = {};
  std::shared_ptr<const void> notes = {};  ///< for the caller, at each replay
};

/// Lasts while a recording runs the user's code, as opposed to the library's part of a step.
struct UsersCode {
  Scoped<bool> runs{recorder()->runs_users_code, true};
  Scoped<bool> notes{thread_state().notes_variables, true};
};

class Replayer {
 public:
  /// One program, and what it was recorded for.
  struct Replay {
    struct Argument {
      Shape shape, strides;
      std::optional<DType> dtype;  // none for an undefined tensor
      Device device;
      bool requires_grad, is_excluded;
      bool ends_requiring_grad;  // the function may call `requires_grad_` on it
    };

    Replay(Recorder&& recording, Variables its_variables)
        : differentiates(recording.has_run_backward),
          program(std::move(recording)),
          variables(std::move(its_variables)) {}
    /// Whether it was recorded for such arguments, and in the modes of this thread.
    bool is_for(Arguments given) const;
    bool suits(Arguments given) const;

    bool differentiates;
    Program program;
    Variables variables;
    bool is_confirmed = !variables.are_assigned();  // see `confirm`
    std::vector<Argument> arguments;
    std::shared_ptr<const Policy> policy = current_policy();
    bool grad_enabled = thread_state().grad_enabled;
    DType dtype = default_dtype();
    std::shared_ptr<const void> notes;

    std::vector<std::size_t> result_counts;
    std::vector<Results> spare_results;  // whichever nobody else holds is used again
    Tensors lent;
  };

  /// Has the last word on a program that is about to run.
  using Gate = std::function<bool(Replay&)>;
  /// Replays the program that suits the arguments, which `function` records if there is none. If a `gate` turns that
  /// program away, nothing runs, and the result is null.
  Results run(Arguments arguments, std::optional<Device> device, const std::function<Traced(const Tensors&)>& function,
              const Gate& gate = {});

  /// That of the latest run.
  const Replay& latest() const;
  std::int64_t recordings() const { return recordings_; }

  std::mutex mutex;

 private:
  static constexpr std::size_t most_programs = 32;

  void record(Arguments arguments, std::optional<Device> device, const std::function<Traced(const Tensors&)>& function);
  bool confirm();
  void warn_if_never_replayed();
  void require_independent(Arguments arguments, const Program& program);
  Results play(Replay& replay, Arguments arguments, const Gate& gate);
  void lend(Replay& replay) const;

  std::list<Replay> replays_;  // the latest first
  Array workspace_;            // all of them share it
  std::vector<const Array*> inputs_;
  std::vector<const TensorState*> leaves_;  // among the arguments; like `inputs_`, it is kept to spare an allocation
  std::int64_t recordings_ = 0;
  std::int64_t recordings_for_variables_ = 0;  // in a row
};

}  // namespace mantissa::detail
