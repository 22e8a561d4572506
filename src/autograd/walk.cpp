#include "walk.h"

#include "observer.h"
#include "ops/ops.h"
#include "recompute.h"

namespace mantissa::detail {

void backward(const Tensor& output, const GradOptions& options,
              const std::function<void(const Keeper&, Tensor)>& store) {
  Walk walk("backward", output, options);
  for (Walk::Node& node : walk.nodes) node.is_target = !node.entry->keeper.expired();
  walk.run(true);

  // Gradients are stored last, so a backward that throws changes none of them.
  for (Walk::Node& node : walk.nodes) {
    const Keeper keeper = node.entry->keeper.lock();
    if (keeper && node.grad.defined()) store(keeper, as_derivative(std::move(node.grad), output));
  }
}

Walk::Walk(const char* op, const Tensor& output, const GradOptions& options, std::uint64_t oldest)
    : op_(op), output_(output), options_(options) {
  if (!state_of(output, op).entry) {
    fail(op, "the ", array_of(output),
         " has no history: it depends on no parameter, was computed under NoGrad, or comes from a gradient that was "
         "taken without {.create_graph = true}");
  }
  const std::vector<Entry*> entries = reverse_topological_order(*state_of(output).entry, edges_, oldest);
  nodes.reserve(entries.size());
  std::size_t edges = 0;
  for (Entry* entry : entries) nodes.push_back({entry, std::exchange(edges, edges + entry->inputs.size())});
}

void Walk::run(bool is_loss) {
  start(is_loss);
  for (Node& node : nodes) visit(node);
}

void Walk::start(bool is_loss) {
  plan();
  announce_backward(output_, is_loss, modes_.previous().place);
  add(nodes.front(), seed());  // which is 1 for a loss
}

void Walk::visit(Node& node) {
  if (node.slices && !pass_parts_on(node)) node.join_slices();
  if (!node.grad.defined()) return;
  Entry& entry = *node.entry;
  if (array_of(node.grad).dtype() != entry.grad_dtype) node.grad = node.grad.to(entry.grad_dtype);
  if (Observer* observer = observing()) observer->reaches(entry, node.grad);
  if (!node.runs) return;

  const Tensor grad = node.is_target ? node.grad : std::move(node.grad);
  if (entry.recomputation) restore_saved_values(entry);
  Backward context(*this, entry, grad, node.first_edge);
  entry.backward(context);  // the chain rule for one op, which calls `give` for each input
  if (!options_.retain_graph && !options_.create_graph && !entry.saved.empty()) {
    entry.saved.clear();
    entry.released = true;
  }
}

/// Finds the nodes that lead to a target, and checks their saved values before anything changes.
void Walk::plan() {
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    const Entry& entry = *node->entry;
    for (std::size_t i = 0; i < entry.inputs.size(); ++i) {
      Node* input = follow(node->first_edge + i);
      if (!input) continue;
      ++input->users;
      node->runs = true;
    }
    if (!node->runs) continue;
    if (entry.released) {
      fail(op_, "an earlier backward has freed the values that ", entry.name,
           " saved: pass {.retain_graph = true} to that one, or run the forward pass again");
    }
    for (const Entry::Saved& value : entry.saved) {
      if (value.array.defined() && !value.may_change && value.array.storage()->version != value.version) {
        fail(op_, "the ", value.array, " that ", entry.name, " saved has since been written in place (version ",
             value.version, ", now ", value.array.storage()->version, "): write after backward, or to a clone");
      }
    }
  }
}

/// A value that several ops use gets the sum of their gradients. The gradient of an f16 value is rounded to f16, here
/// or in the kernel that made it. That is where a scaled gradient above 65504 overflows to inf.
void Walk::add(Node& node, Tensor gradient) const {
  const DType dtype = node.sum_dtype();
  if (node.slices) node.join_slices();
  if (gradient.shape() != node.entry->shape) gradient = sum_to(gradient, node.entry->shape, dtype);
  if (!node.grad.defined()) {
    node.grad = gradient.dtype() == dtype ? std::move(gradient) : gradient.to(dtype);
  } else if (!is_grad_enabled() && has_one_owner(node.grad)) {  // it may be shared: a + b gives a and b one gradient
    node.grad += gradient;
  } else {
    node.grad = (node.grad + gradient).to(dtype);
  }
}

bool Backward::needs(std::size_t input) const { return walk_.follow(first_edge_ + input) != nullptr; }

void Backward::give(std::size_t input, Tensor gradient) {
  Walk::Node* node = walk_.follow(first_edge_ + input);
  if (!node) return;
  if (Observer* observer = observing()) observer->gives(*node->entry, gradient);
  walk_.add(*node, std::move(gradient));
}

/// For a higher derivative, the saved value has to bring its own history along.
Tensor Backward::saved(std::size_t index) const {
  const Entry::Saved& value = entry_.saved[index];
  if (!value.array.defined()) return {};
  Tensor tensor = wrap(value.array);
  if (is_grad_enabled()) state_of(tensor).entry = value.is_result ? entry_.shared_from_this() : value.entry;
  return tensor;
}

void store_gradient(const Keeper& keeper, Tensor gradient) {
  gradient = gradient.to(keeper->array.device());
  if (!keeper->grad.defined()) {  // it will be scaled and clipped in place, so it must share with nothing
    keeper->grad = has_one_owner(gradient) ? std::move(gradient) : mantissa::clone(gradient);
  } else if (is_grad_enabled() || keeper->grad.requires_grad() ||
             size_of(gradient.dtype()) > size_of(keeper->grad.dtype())) {
    keeper->grad = keeper->grad + gradient;
  } else {
    keeper->grad += gradient;
  }
}

}  // namespace mantissa::detail
