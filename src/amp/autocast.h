#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "../tensor/dtype.h"

namespace mantissa::detail {
class Policy;
struct EnteredPlace;
struct AutocastAccess;
}  // namespace mantissa::detail

namespace mantissa::amp {

/// How much of a computation runs in 16 bits. Ops are in one of three classes: allow (matrix products), deny (what
/// needs range or sums many terms) and other.
enum class Level : std::uint8_t {
  O0,  ///< nothing is cast
  OD,  ///< allow runs in 16 bits, and all else in f32
  O1,  ///< allow runs in 16 bits, deny in f32, and other in its widest input's dtype
  O2,  ///< as O1, but of deny only the losses and reductions stay in f32
};

/// Options of `Autocast`.
struct AutocastOptions {
  DType dtype = DType::f16;  ///< f16 or bf16
  Level level = Level::O1;
  std::vector<std::string> allow = {};  ///< names of ops to run in 16 bits
  std::vector<std::string> deny = {};   ///< names of ops to run in f32
  bool promote = true;                  ///< at O2, false runs the other class in 16 bits whatever its inputs
  bool enabled = true;                  ///< false switches an enclosing scope off
  /// Paths of modules, names of a `Scope`, and single ops such as "head/matmul#2", to run in f32. See `advise`.
  std::vector<std::string> keep_f32 = {};

  friend bool operator==(const AutocastOptions&, const AutocastOptions&) = default;
};

/// A thread's precision, as a value. Hand it to another thread's `Autocast` to compute there in the same way.
class AutocastState {
 public:
  /// Autocast off.
  AutocastState() = default;
  /// The options in force. `enabled` is false outside any scope, in fp64 and tf32, and in a pinned module.
  AutocastOptions options() const;
  /// Whether this is fp64 mode.
  bool is_fp64() const;

 private:
  friend struct detail::AutocastAccess;
  std::shared_ptr<const detail::Policy> policy_;
  std::optional<DType> default_dtype_;
};

/// This thread's state.
AutocastState autocast_state();

/// Such as "autocast f16 O1; deny tanh".
std::string to_string(const AutocastState& state);
std::ostream& operator<<(std::ostream& out, const AutocastState& state);

/// Chooses the dtype of each op on this thread until the end of the scope. It never touches f64, integers, booleans or
/// explicit casts. Scopes nest, and an inner one replaces the outer.
class Autocast {
 public:
  [[nodiscard]] explicit Autocast(const AutocastOptions& options);
  template <std::same_as<AutocastState> State>  // a template, so that `Autocast scope({})` means the default options
  [[nodiscard]] explicit Autocast(const State& state) : state_(state) {
    enter();
  }
  ~Autocast();
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;

 private:
  void enter();

  AutocastState state_;
  AutocastState previous_;
  std::shared_ptr<detail::EnteredPlace> place_;
};

/// Names the ops that this thread runs until the end of the scope, for reports and for `keep_f32`.
class Scope {
 public:
  [[nodiscard]] explicit Scope(const std::string& name);
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

 private:
  std::shared_ptr<detail::EnteredPlace> place_;
};

/// Until the end of the scope, ops on this thread widen their floating inputs to f64, and new tensors are f64.
class Fp64 : public Autocast {
 public:
  [[nodiscard]] Fp64();
};

}  // namespace mantissa::amp
