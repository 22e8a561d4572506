#pragma once

#include <functional>
#include <type_traits>

#include "../autograd/state_dict.h"

namespace mantissa::detail {
struct ModuleState;
struct ModuleAccess;
struct InsideModule;
}  // namespace mantissa::detail

namespace mantissa::nn {

/// Options of `Module::load_state_dict`.
struct LoadOptions {
  bool strict = true;  ///< false loads the keys that both have, and reports the others
};

/// What a load that is not strict has left.
struct LoadReport {
  std::vector<std::string> missing_keys;     ///< of the module, which keep their values
  std::vector<std::string> unexpected_keys;  ///< of the dict
};

/// A holder of parameters, buffers and other modules. Like a Tensor it is a handle: a copy shares them all, so modules
/// are safe to copy and to move.
///
///     struct Net : nn::Module {
///       nn::Linear fc = register_module("fc", nn::Linear(4, 2));
///       Tensor gain = register_parameter("gain", ones({2}));
///       Tensor forward(const Tensor& x) override { return gain * fc(x); }
///     };
class Module {
 public:
  Module();
  virtual ~Module() = default;
  Module(const Module& other);
  /// Rebinds the handle. It throws if that would cut a member off from its owner: see `replace_module`.
  Module& operator=(const Module& other);

  /// Runs `forward`.
  Tensor operator()(const Tensor& x) const;
  /// What the module computes. For other arguments or another result, derive from `Callable`.
  virtual Tensor forward(const Tensor& x);

  /// The parameters of this module and those inside it. One that is shared appears once.
  std::vector<Tensor> parameters() const;
  /// The same with their paths, such as "0.weight".
  StateDict named_parameters() const;
  /// The tensors that are saved with the module, but not trained.
  StateDict named_buffers() const;
  /// This module under "", and then all those inside it with their paths. One that is shared appears once.
  std::vector<std::pair<std::string, Module&>> named_modules() const;
  /// Every parameter and buffer under each of its paths, as views with no history.
  StateDict state_dict() const;
  /// Copies values in, converting their dtypes. If a key is missing, unexpected or of another shape, or a value is
  /// out of its dtype's range, it loads nothing. A tied weight needs only one of its keys.
  void load_state_dict(const StateDict& state);
  LoadReport load_state_dict(const StateDict& state, const LoadOptions& options);

  /// Converts the floating parameters and buffers in place, so that optimizers which hold them follow.
  void to(DType dtype);
  /// Moves all parameters and buffers in place.
  void to(Device device);
  /// Drops every parameter's gradient.
  void zero_grad();
  /// Freezes all parameters, which drops their gradients, or lets them train again.
  Module& requires_grad_(bool wanted = true);

  /// Sets the mode of this module and those inside it. Modules start in training mode.
  void train(bool on = true);
  void eval() { train(false); }
  bool is_training() const;

  /// Puts another module under a name that is in use, and returns it: `net.head = net.replace_module("head", ...)`.
  /// The name may be a path. The reference lasts until that name is replaced again.
  template <std::derived_from<Module> M>
  M& replace_module(const std::string& name, M module) {
    return static_cast<M&>(adopt(name, std::make_shared<M>(std::move(module)), true));
  }

 protected:
  /// Runs `work` as a call of this module, which `pin`, `keep_f32` and the reports then know of. It is for entry points
  /// besides `forward`: `Tensor decode(const Tensor& z) const { return inside([&] { return tanh(up(z)); }); }`.
  template <class Work>
  decltype(auto) inside(Work&& work) const {
    const std::shared_ptr<detail::InsideModule> call = enter();
    return work();
  }

  /// Adds a parameter and returns it. A tensor that already is one, frozen or not, is shared, which ties weights; any
  /// other is copied.
  Tensor register_parameter(const std::string& name, const Tensor& value);
  /// Adds a buffer and returns it. Update it in place: `=` would only rebind your handle.
  Tensor register_buffer(const std::string& name, const Tensor& value);
  /// Adds a module, and returns a reference that lasts as long as any copy of this one.
  template <std::derived_from<Module> M>
  M& register_module(const std::string& name, M module) {
    return static_cast<M&>(adopt(name, std::make_shared<M>(std::move(module)), false));
  }

 private:
  friend struct detail::ModuleAccess;
  std::shared_ptr<detail::InsideModule> enter() const;
  Module& adopt(const std::string& name, std::shared_ptr<Module> module, bool replaces);

  std::shared_ptr<detail::ModuleState> state_;
};

/// The base of a module whose `forward` takes any arguments and returns anything. If that takes one tensor and returns
/// something else, it must be const.
///
///     struct Block : nn::Callable<Block> {
///       std::pair<Tensor, Tensor> forward(const Tensor& x, const Tensor& mask);
///     };
///     auto [y, weights] = block(x, mask);
template <class Self>
class Callable : public Module {  // NOLINT(bugprone-crtp-constructor-accessibility): a model may derive from another
 public:
  /// Runs `forward`.
  template <class... Arguments>
  decltype(auto) operator()(Arguments&&... arguments) const {
    Self& self = const_cast<Self&>(static_cast<const Self&>(*this));
    return inside([&]() -> decltype(auto) { return self.forward(std::forward<Arguments>(arguments)...); });
  }

 private:
  // This hides the virtual function once, so that compilers do not warn of each `forward` that differs from it.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Woverloaded-virtual"
  void forward(Callable* /*unused*/) {}
#pragma GCC diagnostic pop
};

/// A line for each module, with its type, its parameters and their count, and then the totals.
std::string to_string(const Module& module);
std::ostream& operator<<(std::ostream& out, const Module& module);

}  // namespace mantissa::nn
