// What a Tensor is a handle to: its numbers, its place on the tape, and its gradient.
#pragma once

#include "../tensor/array.h"
#include "../tensor/message.h"
#include "tensor.h"

namespace mantissa::detail {

struct Entry;
/// Drops a reference to an entry. However long the history that dies with it, this does not recurse.
void let_go(std::shared_ptr<Entry> entry) noexcept;

/// What only a parameter needs. All but the last two say how a 16-bit weight keeps small updates.
struct WeightState {
  Tensor remainder;
  std::shared_ptr<struct RemainderShard> shard = {};  // takes its place under a sharded optimizer
  DType remainder_dtype = DType::f32;
  bool rounds_at_random = false;
  bool wide_gradient = false;
  std::uint64_t loads = 0;  // how often `load_state_dict` has replaced it
  bool is_frozen = false;   // it has wanted a gradient and no longer does, so it is still a parameter

  bool has_remainder() const { return remainder.defined() || shard; }
};

struct TensorState {
  explicit TensorState(Array values) : array(std::move(values)) {}
  ~TensorState() { let_go(std::move(entry)); }

  Array array;
  std::shared_ptr<Entry> entry;  // the op that made it, or its leaf; null if it wants no gradient
  Tensor grad;
  std::uint64_t clears = 0;  // how often `zero_grad` has dropped the gradient
  std::unique_ptr<WeightState> weight;
};

/// The library's own way into handles.
struct Access {
  static const std::shared_ptr<TensorState>& state(const Tensor& tensor) { return tensor.handle_.get(); }
  static const Handle& handle(const Tensor& tensor) { return tensor.handle_; }
  static Tensor wrap(std::shared_ptr<TensorState> state) {
    Tensor tensor;
    tensor.handle_.state_ = std::move(state);
    return tensor;
  }
  static const Tensor* tensor(const Operand& operand) { return operand.tensor_; }
  static double value(const Operand& operand) { return operand.value_; }
  static bool is_integer(const Operand& operand) { return operand.is_integer_; }
};

/// A tensor with these numbers, and no history.
inline Tensor wrap(Array array) { return Access::wrap(std::make_shared<TensorState>(std::move(array))); }

inline TensorState& state_of(const Tensor& tensor, const char* op = "Tensor") {
  if (!tensor.defined())
    fail(op, "got an undefined tensor (default-constructed, or a gradient that was never computed)");
  return *Access::state(tensor);
}

inline const Array& array_of(const Tensor& tensor, const char* op = "Tensor") { return state_of(tensor, op).array; }

/// An optional operand.
inline const Array* array_if(const Tensor& tensor) { return tensor.defined() ? &array_of(tensor) : nullptr; }

inline WeightState& weight_state(const Tensor& tensor) {
  std::unique_ptr<WeightState>& weight = state_of(tensor).weight;
  if (!weight) weight = std::make_unique<WeightState>();
  return *weight;
}

/// Whether no other handle or view can see the tensor's numbers, so that they may be overwritten.
bool has_one_owner(const Tensor& tensor);

/// Replaces the numbers of a leaf, and converts its gradient to match, so that every handle to it sees the change.
void convert_in_place(const Tensor& leaf, DType dtype, Device device);

}  // namespace mantissa::detail
