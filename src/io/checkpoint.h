#pragma once

#include <functional>

#include "../autograd/state_dict.h"

namespace mantissa::io {

/// One named thing in a checkpoint. It refers to that thing, and loading writes to it.
class Part {
 public:
  /// A module, an optimizer, a Precision, a scaler, or anything else with `state_dict` and `load_state_dict`.
  template <class T>
  requires requires(const T& object) { StateDict(object.state_dict()); }
  Part(std::string name, T& object) : name_(std::move(name)), get_([&object] { return object.state_dict(); }) {
    if constexpr (!std::is_const_v<T>) set_ = [&object](const StateDict& state) { object.load_state_dict(state); };
  }
  /// A tensor, which is loaded in place.
  Part(std::string name, const Tensor& tensor);
  /// A number or a string of your own.
  template <class T>
  requires std::is_arithmetic_v<std::remove_cvref_t<T>> || std::same_as<std::remove_cvref_t<T>, std::string> Part(
      std::string name, T&& value)
      : name_(std::move(name)) {
    using Value = std::remove_cvref_t<T>;
    using Stored = std::conditional_t<std::is_integral_v<Value>, std::int64_t,
                                      std::conditional_t<std::is_floating_point_v<Value>, double, Value>>;
    get_ = [stored = static_cast<Stored>(value)] { return encode(stored); };
    if constexpr (std::is_same_v<T, Value&>) {
      set_ = [&value](const StateDict& state) {
        Stored stored{};
        decode(state, stored);
        if (std::is_integral_v<Value> && static_cast<Stored>(static_cast<Value>(stored)) != stored) {
          throw Error("the saved number does not fit its variable");
        }
        value = static_cast<Value>(stored);
      };
    }
  }

 private:
  friend void save_checkpoint(const std::string& path, const std::vector<Part>& parts);
  friend void load_checkpoint(const std::string& path, const std::vector<Part>& parts);
  static StateDict encode(std::int64_t value);
  static StateDict encode(double value);
  static StateDict encode(const std::string& value);
  static void decode(const StateDict& state, std::int64_t& value);
  static void decode(const StateDict& state, double& value);
  static void decode(const StateDict& state, std::string& value);

  std::string name_;
  std::function<StateDict()> get_;
  std::function<void(const StateDict&)> set_;
};

/// Writes the parts and this thread's random state to one safetensors file, with a format version and a checksum.
/// If it fails or is killed, the file that was there stays whole.
void save_checkpoint(const std::string& path, const std::vector<Part>& parts);

/// Restores the parts, or on any error none of them. If they are all the parts in the file, the random state too.
void load_checkpoint(const std::string& path, const std::vector<Part>& parts);

}  // namespace mantissa::io
