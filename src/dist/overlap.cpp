#include "overlap.h"

#include <algorithm>
#include <unordered_map>

#include "../autograd/walk.h"

namespace mantissa::detail {

void Overlap::backward(const Tensor& loss, const std::vector<Tensor>& parameters, const Replicas::Store& store) const {
  struct Leaf {
    std::size_t parameter;
    std::vector<Walk::Node*> nodes = {};
    std::size_t complete_at = 0;  // how many nodes must have been visited
  };
  std::vector<Leaf> leaves;
  leaves.reserve(parameters.size());
  std::unordered_map<const void*, Leaf*> leaf_of;  // by the parameter's state, and by its entries
  for (std::size_t p = parameters.size(); p-- > 0;) leaf_of[&state_of(parameters[p])] = &leaves.emplace_back(Leaf{p});

  const GradOptions options;
  Walk walk("backward", loss, options);
  for (Walk::Node& node : walk.nodes) {
    const Keeper keeper = node.entry->keeper.lock();
    node.is_target = keeper != nullptr;
    const auto found = leaf_of.find(keeper.get());
    if (found == leaf_of.end()) continue;
    Leaf* const leaf = found->second;
    leaf->nodes.push_back(&node);
    leaf_of[node.entry] = leaf;
  }
  std::size_t opens_at = 0;
  for (std::size_t i = 0; i < walk.nodes.size(); ++i) {
    const Entry& entry = *walk.nodes[i].entry;
    if (entry.is_users || (blocks_may_meet && entry.recomputation)) opens_at = i + 1;
    for (const Entry::Input& input : entry.inputs) {
      if (const auto found = leaf_of.find(input.entry.get()); found != leaf_of.end())
        found->second->complete_at = i + 1;
    }
  }
  std::ranges::stable_sort(leaves, {}, &Leaf::complete_at);

  auto hand_over = [&](Walk::Node& node) {
    const Keeper keeper = node.entry->keeper.lock();
    if (keeper && node.grad.defined()) store(keeper, std::exchange(node.grad, {}));
  };
  walk.start(true);
  std::size_t stored = 0, told = 0;  // of the leaves
  for (std::size_t visited = 0; visited <= walk.nodes.size(); ++visited) {
    if (visited > 0) walk.visit(walk.nodes[visited - 1]);
    for (; stored < leaves.size() && leaves[stored].complete_at <= visited; ++stored) {
      for (Walk::Node* node : leaves[stored].nodes) {
        walk.visit(*node);
        hand_over(*node);
      }
    }
    if (visited == opens_at) {
      std::vector<int> turns(parameters.size());
      int turn = 0;
      for (std::size_t i = 0; i < leaves.size(); ++i) {
        const std::size_t p = leaves[i].parameter;
        if (i >= stored || state_of(parameters[p]).grad.defined()) turns[p] = ++turn;
      }
      open(std::move(turns));
    }
    for (; visited >= opens_at && told < stored; ++told) complete(leaves[told].parameter);
  }
  std::ranges::for_each(walk.nodes, hand_over);
}

}  // namespace mantissa::detail
