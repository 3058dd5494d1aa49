#include "finegrad/autograd/history.h"

#include <algorithm>

namespace finegrad {

History::History(std::span<const Tensor> outputs, uint64_t horizon) : horizon_(horizon) {
  const auto meet = [&](Node* node) {
    if (node == nullptr || find(node) >= 0) return;
    node->scratch = static_cast<uint32_t>(nodes_.size());
    nodes_.push_back(node);
  };
  for (const Tensor& output : outputs) {
    if (output.defined()) meet(output.root().node.get());
  }
  // NOLINTNEXTLINE(modernize-loop-convert): the list grows while it is read
  for (size_t next = 0; next < nodes_.size(); ++next) {
    if (ends_at(*nodes_[next])) continue;
    for (const Edge& edge : nodes_[next]->edges()) meet(edge.node.get());
  }
  sort();
  for (size_t i = 0; i < nodes_.size(); ++i) nodes_[i]->scratch = static_cast<uint32_t>(i);
}

// The ends may be of any age. The rest usually have nearly consecutive numbers, which sort by
// placing.
void History::sort() {
  std::vector<Node*> inner;
  inner.reserve(nodes_.size());
  size_t count = 0;
  uint64_t oldest = ~uint64_t{0};
  uint64_t newest = 0;
  for (Node* node : nodes_) {
    if (ends_at(*node)) {
      nodes_[count++] = node;
      continue;
    }
    inner.push_back(node);
    oldest = std::min(oldest, node->order);
    newest = std::max(newest, node->order);
  }
  if (inner.empty()) return;
  if (newest - oldest < 8 * inner.size()) {
    std::vector<Node*> places(newest - oldest + 1);
    for (Node* node : inner) places[node->order - oldest] = node;
    inner = std::move(places);
  } else {
    std::ranges::sort(inner, {}, &Node::order);
  }
  for (Node* node : inner) {
    if (node != nullptr) nodes_[count++] = node;
  }
}

}  // namespace finegrad
