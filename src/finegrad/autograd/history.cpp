#include "finegrad/autograd/history.h"

#include <algorithm>

namespace finegrad {

[[gnu::flatten]] History::History(std::span<const Tensor> outputs, uint64_t horizon)
    : horizon_(horizon) {
  met_.reserve(64);
  const auto meet = [&](Node* node) __attribute__((always_inline)) {
    if (node == nullptr || has_met(*node)) return;
    node->scratch = static_cast<uint32_t>(met_.size());
    const Met met{node, ends_at(*node) ? 0 : node->order + 1};
    met_.push_back(met);
  };
  for (const Tensor& output : outputs) {
    if (output.defined()) meet(output.root().node.get());
  }
  for (size_t next = 0; next < met_.size(); ++next) {
    edge_count_ += met_[next].node->edge_count;
    if (met_[next].order == 0) continue;
    for (const Edge& edge : met_[next].node->edges()) meet(edge.node.get());
  }
  sort();
}

// The ends may be of any age. The rest usually have nearly consecutive numbers, which sort by
// placing.
void History::sort() {
  positions_.resize(met_.size());
  nodes_.resize(met_.size());
  int32_t count = 0;
  const auto append = [&](int32_t index) {
    positions_[index] = count;
    nodes_[count++] = met_[index].node;
  };
  uint64_t oldest = ~uint64_t{0};
  uint64_t newest = 0;
  for (int32_t i = 0; i < std::ssize(met_); ++i) {
    const uint64_t order = met_[i].order;
    if (order == 0) append(i);
    if (order != 0) oldest = std::min(oldest, order);
    newest = std::max(newest, order);
  }
  if (newest == 0) return;
  const bool by_placing = newest - oldest < 8 * met_.size();
  std::vector<int32_t> inner(by_placing ? newest - oldest + 1 : 0, -1);
  for (int32_t i = 0; i < std::ssize(met_); ++i) {
    if (met_[i].order == 0) continue;
    (by_placing ? inner[met_[i].order - oldest] : inner.emplace_back()) = i;
  }
  if (!by_placing) std::ranges::sort(inner, {}, [&](int32_t i) { return met_[i].order; });
  for (const int32_t i : inner) {
    if (i >= 0) append(i);
  }
}

}  // namespace finegrad
