// The tape remembers how each tensor was computed, so that backward can apply the chain rule. It has one Entry for
// each op whose result needs a gradient. An entry owns the entries of its inputs, so a tensor keeps exactly its own
// history alive, and there is no global list to clear.
#pragma once

#include <span>

#include "grad.h"
#include "tensor_state.h"

namespace mantissa::detail {

class Backward;

struct Entry : std::enable_shared_from_this<Entry> {
  struct Input {
    std::shared_ptr<Entry> entry;  // null if the input wants no gradient
    std::optional<DType> dtype;    // for printing the tape; none for a C++ number or an absent tensor
  };

  /// A value that backward needs. The entry's own result is saved without its entry, or the entry would own itself.
  struct Saved {
    Array array;
    std::uint64_t version = 0;  // of its storage then, which shows whether it has been overwritten since
    std::shared_ptr<Entry> entry;
    bool is_result = false;
    bool may_change = false;  // backward can make it again, so a write to it is no error
  };

  Entry(const char* op, const Array& result);
  ~Entry();
  Entry(const Entry&) = delete;
  Entry& operator=(const Entry&) = delete;

  /// Appends to `saved`. An undefined tensor just holds a place.
  void save(const Tensor& tensor);
  bool wants(std::size_t input) const { return inputs[input].entry != nullptr; }
  /// A leaf is a tensor that no op made. `parameter` gives a weight such an entry, whose keeper is the weight itself.
  bool is_leaf() const { return !backward; }

  std::vector<Input> inputs;
  std::vector<Saved> saved;
  std::function<void(Backward&)> backward;  // from the result's gradient to those of the inputs
  std::function<Array(const Array&)> view;  // if the op is a view, it takes that of a contiguous input
  std::weak_ptr<TensorState> keeper;        // the tensor whose `grad` collects this entry's gradient, if any

  const char* name;
  std::uint64_t number;  // entries are numbered as they are made, so each comes after its inputs
  Shape shape;
  DType dtype;
  DType grad_dtype;  // the result's dtype, unless the gradient should skip a rounding (see `cast`)
  Device device;
  bool is_cast = false;
  bool is_users = false;  // its backward is that of a `Function`
  bool released = false;  // an earlier backward has freed `saved`

  std::shared_ptr<class Recomputation> recomputation;  // set while `recompute` has taken the saved arrays away
  std::shared_ptr<struct Site> site;                   // where in the model it was made, for `Watch`
  std::shared_ptr<Entry> derivative_of;                // the output that this is a gradient of (see grad.cpp)
  std::shared_ptr<Entry> next_dying;                   // see `let_go`
};

/// Puts `result` on the tape if grad mode is on and some input wants a gradient. Returns the new entry, in which the op
/// then saves values and sets `backward`, or else null. An input may be null or undefined.
Entry* put_on_tape(const Tensor& result, const char* name, std::span<const Tensor* const> inputs);
inline Entry* put_on_tape(const Tensor& result, const char* name, std::initializer_list<const Tensor*> inputs) {
  return put_on_tape(result, name, std::span(inputs.begin(), inputs.size()));
}

/// What an entry's `backward` sees. If `is_grad_enabled()`, its own ops go on the tape too, for higher derivatives.
class Backward {
 public:
  /// The gradient of the result, in the result's shape.
  const Tensor& grad() const { return grad_; }
  Tensor saved(std::size_t index) const;
  const Array& saved_array(std::size_t index) const { return entry_.saved[index].array; }

  /// Whether this backward pass has any use for an input's gradient.
  bool needs(std::size_t input) const;
  const Shape& shape(std::size_t input) const { return entry_.inputs[input].entry->shape; }
  /// The dtype in which an input wants its gradient.
  DType dtype(std::size_t input) const { return entry_.inputs[input].entry->grad_dtype; }
  /// Hands an input its gradient. The engine sums it over any axes that were broadcast, and restores the dtype.
  void give(std::size_t input, Tensor gradient);

  // Some ops save a pass over memory with these. shortcuts.cpp explains them.
  void give_slice(std::size_t input, const Tensor& gradient, const struct Slice& slice, const Shape& strides);
  void give_gathered(std::size_t input, const Tensor& gradient, std::size_t axis, const Array& index);
  Tensor take_sum(std::size_t input);
  void skip_cast(std::size_t input);

 private:
  friend class Walk;
  Backward(class Walk& walk, Entry& entry, const Tensor& grad, std::size_t first_edge)
      : walk_(walk), entry_(entry), grad_(grad), first_edge_(first_edge) {}

  Walk& walk_;
  Entry& entry_;
  const Tensor& grad_;
  std::size_t first_edge_;
};

/// The entries that `root` depends on, itself included, such that each comes before its inputs. `edges` gets, for each
/// input of each entry in turn, its place in that order, or -1 if it wants no gradient or its number is below `oldest`.
std::vector<Entry*> reverse_topological_order(Entry& root, std::vector<std::ptrdiff_t>& edges,
                                              std::uint64_t oldest = 0);

/// A tensor that collects its gradient.
using Keeper = std::shared_ptr<TensorState>;

/// Walks back from `output`, and then hands each keeper's gradient to `store`.
void backward(const Tensor& output, const GradOptions& options,
              const std::function<void(const Keeper&, Tensor)>& store);

/// Under `create_graph`, gives a gradient of its own, which remembers the output that it is a derivative of.
Tensor as_derivative(Tensor gradient, const Tensor& output);

/// Adds to the keeper's `grad`.
void store_gradient(const Keeper& keeper, Tensor gradient);

/// Sums a tensor down to a shape that broadcasts to its own, and rounds the result once to `dtype`.
Tensor sum_to(const Tensor& x, const Shape& shape, DType dtype);

/// The number that the next entry will get, and how many entries exist in this process.
std::uint64_t next_entry_number();
std::int64_t live_entries();

}  // namespace mantissa::detail
