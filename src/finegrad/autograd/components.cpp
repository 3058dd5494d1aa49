#include "finegrad/autograd/components.h"

#include <algorithm>
#include <numeric>

#include "finegrad/autograd/view_set.h"

namespace finegrad {
namespace {

using Uses = std::vector<std::pair<int32_t, int32_t>>;  // (a node or its part, what it uses)

// Sets of nodes, which `join` merges.
class Partition {
 public:
  explicit Partition(size_t size) : parent_(size) { std::iota(parent_.begin(), parent_.end(), 0); }

  int32_t top(int32_t at) {
    while (parent_[at] != at) at = parent_[at] = parent_[parent_[at]];
    return at;
  }
  void join(int32_t a, int32_t b) { parent_[top(a)] = top(b); }

 private:
  std::vector<int32_t> parent_;
};

bool has_history(const Tensor& x) { return x.defined() && x.requires_grad(); }

// Joins the nodes that are not leaves, and lists the uses of those that are.
Uses join_nodes(History& history, Partition& partition) {
  const PoolVector<History::Entry>& nodes = history.entries();
  Uses uses;
  for (int32_t user = 0; user < std::ssize(nodes); ++user) {
    if (nodes[user].order == 0) uses.emplace_back(user, user);
    for (const int32_t operand : history.operands(nodes[user])) {
      if (operand < 0) continue;
      if (nodes[operand].order != 0) {
        partition.join(operand, user);
      } else {
        uses.emplace_back(user, operand);
      }
    }
  }
  return uses;
}

// For each node, the most outputs that lie on a path behind it.
std::vector<int32_t> depths(History& history, std::span<const Tensor> outputs) {
  const PoolVector<History::Entry>& nodes = history.entries();
  std::vector<int32_t> is_output(nodes.size());
  for (const Tensor& output : outputs) {
    if (has_history(output)) is_output[history.find(output.root().node.get())] = 1;
  }
  std::vector<int32_t> depth(nodes.size());
  for (const int32_t user : history.sequence()) {
    for (const int32_t operand : history.operands(nodes[user])) {
      if (operand >= 0 && nodes[operand].order != 0)
        depth[user] = std::max(depth[user], depth[operand] + is_output[operand]);
    }
    const Folded* folded = is_output[user] != 0 ? as_folded(*nodes[user].node) : nullptr;
    if (folded != nullptr) depth[user] += folded->level;
  }
  return depth;
}

Uses uses_of(const History& history, std::span<const Tensor> earlier) {
  Uses uses;
  const ViewSet set(earlier);
  for (int32_t user = 0; !set.empty() && user < std::ssize(history.entries()); ++user) {
    const History::Entry& entry = history.entries()[user];
    if (entry.order == 0) continue;
    const auto note = [&](size_t position, const Lineage& /*child*/) {
      uses.emplace_back(user, static_cast<int32_t>(position));
    };
    const std::span<Edge> edges = entry.node->edges();
    for (const Edge& edge : edges) set.for_each_passed(edge.node.get(), edge.lineage, note);
    const Folded* folded = entry.has_extras ? as_folded(*entry.node) : nullptr;
    if (folded == nullptr) continue;
    for (const auto& [operand, lineage] : folded->uses)
      set.for_each_passed(edges[0].node->edges()[operand].node.get(), lineage, note);
  }
  return uses;
}

// One output is one part, with every end of its history.
std::vector<Component> sole_component(History history) {
  std::vector<Component> parts = {{{0}, {}, {0}, {}}};
  Component& part = parts[0];
  for (const int32_t position : history.sequence()) {
    if (history.entries()[position].order != 0) break;
    part.leaves.emplace_back(history.entries()[position].node);
  }
  part.history = std::move(history);
  return parts;
}

}  // namespace

std::vector<Component> components(std::span<const Tensor> outputs, uint64_t horizon,
                                  std::span<const Tensor> earlier) {
  History history(outputs, horizon);
  if (outputs.size() == 1 && has_history(outputs[0]) && earlier.empty())
    return sole_component(std::move(history));

  Partition partition(history.entries().size());
  Uses leaf_uses = join_nodes(history, partition);
  const std::vector<int32_t> depth = depths(history, outputs);
  std::vector<Component> parts;
  std::vector<int32_t> part_of(depth.size(), -1);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!has_history(outputs[i])) continue;
    const int32_t position = history.find(outputs[i].root().node.get());
    int32_t& part = part_of[partition.top(position)];
    if (part < 0) {
      part = static_cast<int32_t>(parts.size());
      parts.emplace_back();
    }
    parts[part].outputs.push_back(i);
    parts[part].levels.push_back(depth[position]);
  }

  const auto by_part = [&](Uses uses) {
    for (auto& use : uses) use.first = part_of[partition.top(use.first)];
    std::erase_if(uses, [](const auto& use) { return use.first < 0; });
    std::ranges::sort(uses);
    uses.erase(std::unique(uses.begin(), uses.end()), uses.end());
    return uses;
  };
  for (const auto& [part, leaf] : by_part(std::move(leaf_uses)))
    parts[part].leaves.emplace_back(history.entries()[leaf].node);
  for (const auto& [part, tensor] : by_part(uses_of(history, earlier)))
    parts[part].passed.push_back(tensor);
  return parts;
}

}  // namespace finegrad
