// In a convolutional network most batch norms are followed by a ReLU, and some by a residual sum before it. The norm's
// kernels can do both as they write, which saves a pass over memory for each.
#include <algorithm>

#include "dataflow.h"

namespace mantissa::detail {
namespace {

class Activations : Dataflow {
 public:
  using Dataflow::Dataflow;

  /// The sum and the ReLU move up into the norm.
  void into_forward(std::size_t at) {
    Instruction& now = code.instructions[at];
    auto& norm = std::get<kind::BatchNorm>(now.call.kind);
    Value& y = now.out[norm.y];
    if (const Instruction* sum = only_reader(y, now, MapOp::add)) {
      const Value& other =
          sum->in[sum->in[slot_a].view.defined() && sum->in[slot_a].buffer == y.buffer ? slot_b : slot_a];
      if (!is_settled(other, at) || !is_like(other.view, y.view)) return;
      now.in.resize(norm.addend + 1);
      now.in[norm.addend] = other;
      take_result(y, *sum, at);
    }
    if (const Instruction* relu = only_reader(y, now, MapOp::relu)) {
      norm.rectifies = true;
      take_result(y, *relu, at);
    }
  }

  /// The gradient of a ReLU moves down into the norm that is the first to read it.
  void into_backward(std::size_t at) {
    using Backward = kind::BatchNormBackward;
    Instruction& now = code.instructions[at];
    const Value passed = now.in[Backward::grad];
    const std::vector<std::size_t>& uses = readers[passed.buffer];
    if (!is_made_once(passed) || uses[0] != at || std::ranges::count(uses, at) > 1) return;
    const std::size_t relu_at = made_at(passed);
    const Instruction& relu = code.instructions[relu_at];
    if (!is_map_of(relu, MapOp::relu, 1) || relu.call.compute != now.call.compute ||
        !is_like(relu.out[0].view, passed.view))
      return;
    const Value &g = relu.in[slot_g], &y = relu.in[slot_y];
    auto fits = [&](const Value& value) { return is_settled(value, relu_at) && is_like(value.view, passed.view); };
    // After another map, such as the sum of two gradients, the ReLU's costs less in that map's pass.
    if (!fits(g) || !fits(y) || code.instructions[made_at(g)].call.as<kind::Map>()) return;
    now.in.resize(Backward::rectified + 1);
    now.out.resize(Backward::passed + 1);
    now.in[Backward::grad] = g;
    now.in[Backward::rectified] = y;
    now.out[Backward::passed] = passed;
    is_absorbed[relu_at] = true;
  }

  std::vector<bool> is_absorbed = std::vector<bool>(code.instructions.size());

 private:
  static bool is_like(const Array& a, const Array& b) {
    return a.is_contiguous() && a.shape() == b.shape() && a.dtype() == b.dtype();
  }

  /// The map that alone reads a norm's result, if it is `op`, and makes a new temporary of the same form.
  const Instruction* only_reader(const Value& y, const Instruction& norm, MapOp op) const {
    if (!is_made_once(y) || readers[y.buffer].size() != 1) return nullptr;
    const Instruction& map = code.instructions[readers[y.buffer][0]];
    if (!is_map_of(map, op) || map.call.compute != norm.call.compute) return nullptr;
    auto is_y = [&](const Value& value) { return value.view.defined() && value.view.is_same_view(y.view); };
    const Value& result = map.out[0];
    const bool fits = std::ranges::any_of(map.in, is_y) && is_like(result.view, y.view) && is_made_once(result);
    return fits ? &map : nullptr;
  }

  void take_result(Value& y, const Instruction& map, std::size_t at) {
    y = map.out[0];
    lives[y.buffer].first_write = lives[y.buffer].last_write = at;
    is_absorbed[&map - code.instructions.data()] = true;
  }
};

}  // namespace

void absorb_activations(Code& code) {
  Activations activations(code);
  for (std::size_t at = 0; at < code.instructions.size(); ++at) {
    if (code.instructions[at].call.as<kind::BatchNorm>()) activations.into_forward(at);
    if (code.instructions[at].call.as<kind::BatchNormBackward>()) activations.into_backward(at);
  }
  erase_instructions(code, activations.is_absorbed);
}

}  // namespace mantissa::detail
