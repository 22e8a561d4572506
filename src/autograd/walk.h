// One backward pass. It lists the entries that the output depends on, and visits each after all the ops that used its
// result. By then its gradient is complete: the sum of what those ops gave it.
#pragma once

#include "../tensor/element.h"
#include "../tensor/thread_state.h"
#include "slices.h"
#include "tape.h"

namespace mantissa::detail {

class Walk {
 public:
  /// What the pass knows of one entry.
  struct Node {
    Entry* entry = nullptr;
    std::size_t first_edge = 0;                   // its inputs are this edge and those after it
    Tensor grad = {};                             // the sum so far
    std::unique_ptr<SliceGradients> slices = {};  // gradients of its parts, which have yet to become `grad`
    int users = 0;                                // how many ops will add to `grad`
    bool is_target = false;                       // the caller wants `grad`
    bool runs = false;                            // it leads to a target, so its backward has to run

    /// A sum of many terms is kept in at least f32, and rounded when it is complete.
    DType sum_dtype() const { return users > 2 ? compute_type(entry->grad_dtype) : entry->grad_dtype; }
    void add_part(const PartGradient& part, const Shape& strides);
    void join_slices();
  };

  /// No gradient is wanted for an entry whose number is below `oldest`.
  Walk(const char* op, const Tensor& output, const GradOptions& options, std::uint64_t oldest = 0);
  /// Leaves the gradients of the targets in their nodes. `is_loss` tells `backward` from `grad`.
  void run(bool is_loss);
  /// Its two halves: the seed, and then one node after another, once all ops that used that node's result have run.
  void start(bool is_loss);
  void visit(Node& node);

  std::vector<Node> nodes;  // in reverse topological order, so the output's comes first

 private:
  friend class Backward;
  void plan();
  void add(Node& node, Tensor gradient) const;
  bool pass_parts_on(Node& node);
  Tensor seed() const;

  /// The node that an edge leads to, if its gradient is needed.
  Node* follow(std::size_t edge) {
    Node* node = edges_[edge] < 0 ? nullptr : &nodes[edges_[edge]];
    return node && (node->is_target || node->runs) ? node : nullptr;
  }

  const char* op_;
  const Tensor& output_;
  const GradOptions& options_;
  std::vector<std::ptrdiff_t> edges_;
  // Dtypes come from the tape, so the caller's autocast has no say while the walk lasts.
  Scoped<ThreadState> modes_{
      thread_state(), {.grad_enabled = options_.create_graph, .observer = thread_state().observer, .in_op = true}};
};

}  // namespace mantissa::detail
