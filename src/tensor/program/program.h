// A recording that has been optimised, and can be run again and again.
#pragma once

#include <algorithm>
#include <span>
#include <thread>

#include "recorder.h"

namespace mantissa::detail {

class Program {
 public:
  explicit Program(Recorder&& recording);
  Program(const Program&) = delete;  // its calls point into it
  Program& operator=(const Program&) = delete;

  /// Whether state that it uses is gone or has been converted, so that it can never run again.
  bool is_stale() const;
  /// Whether the host is as it was at the recording.
  bool guards_hold() const;

  /// Whether the storage is part of its outside state.
  bool uses(const Storage& storage) const { return find_outside(storage) != nullptr; }
  /// An input that shares its storage with another input or with outside state, such that one of the two is written
  /// while the other is in use. The recording saw the two apart. Null if there is none.
  const Array* overwritten_input(std::span<const Array* const> inputs);

  const Code& code() const { return code_; }
  const Code& as_recorded() const { return recorded_; }

  /// On a GPU, the first run shows how much working memory each kernel takes, and a graph needs that in the workspace.
  /// Call this before a run. It returns whether it planned the workspace anew, which moves the results.
  bool plan_scratch();
  /// Gives it the memory for its next run. The results are in `workspace` until its next use.
  void bind(const Array& workspace);
  /// Runs on inputs that are laid out as those of the recording.
  void run(std::span<const Array* const> inputs);

  /// How a run gets its calls to the device.
  enum class Launch : std::uint8_t { one_by_one, new_graph, known_graph };
  /// The best way that is open to the next run, once it is bound.
  Launch launch() const { return launch_; }
  /// Holds the next run to a way that is no better than this.
  void limit_launch(Launch most) { launch_ = std::min(launch_, most); }
  void drop_graph() { graph_ = {}; }

 private:
  void bind_weight_casts();
  void run_calls();
  void measure_scratch(Backend& device);
  std::function<void()> capture(Backend& device) const;

  Code code_, recorded_;
  std::vector<std::shared_ptr<Storage>> constants_;
  std::vector<Guard> guards_;
  std::vector<std::function<void()>> effects_;

  struct Outside {
    Storage* storage;
    const Buffer* buffer;
    bool is_written;
  };
  const Outside* find_outside(const Storage& storage) const;

  std::vector<Outside> outside_;  // in the order of their storages' addresses
  std::vector<Lifetime> recorded_lives_;
  std::vector<std::pair<const Storage*, std::size_t>> written_inputs_;  // kept, so that a replay allocates nothing
  std::vector<bool> writes_input_;
  std::vector<const Array*> operands_;
  std::vector<Call> calls_;
  std::vector<const Call*> launches_;  // those that are not fused to another

  char* workspace_ = nullptr;
  std::vector<Array> shared_casts_;  // held during a run, because another thread may replace a weight's cast
  std::vector<Array> staged_;        // on a GPU, copies of the inputs at fixed addresses
  enum class Scratch : std::uint8_t { unknown, measured, planned } scratch_ = Scratch::unknown;
  Launch launch_ = Launch::one_by_one;
  std::function<void()> graph_;
  std::thread::id graph_thread_;
};

}  // namespace mantissa::detail
