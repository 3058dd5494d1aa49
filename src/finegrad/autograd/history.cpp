#include "finegrad/autograd/history.h"

#include <algorithm>

namespace finegrad {
namespace {

// Room that costs nothing until it is touched, and spares most lists from being copied.
constexpr size_t kReserved = 2048;

}  // namespace

[[gnu::flatten]] History::History(std::span<const Tensor> outputs, uint64_t horizon) {
  entries_.reserve(kReserved);
  operands_.reserve(2 * kReserved);
  uint32_t count = 0;
  const auto meet = [&](Node* node) __attribute__((always_inline)) {
    if (node == nullptr) return -1;
    if (node->scratch >= count || entries_[node->scratch].node != node) {
      entries_.emplace_back().node = node;
      __builtin_prefetch(node + 1);
      node->scratch = count++;
    }
    return static_cast<int32_t>(node->scratch);
  };
  for (const Tensor& output : outputs) {
    if (output.defined()) meet(output.root().node.get());
  }
  uint64_t oldest = ~uint64_t{0};
  uint64_t newest = 0;
  uint32_t edges = 0;
  for (uint32_t next = 0; next < count; ++next) {
    Entry& entry = entries_[next];
    Node& node = *entry.node;
    node.prefetch_older();
    entry.has_extras = node.extras != nullptr;
    if (node.edge_count == 0 || node.order < horizon) {
      sequence_.push_back(static_cast<int32_t>(next));
      continue;
    }
    entry.order = node.order + 1;
    entry.edge_count = node.edge_count;
    entry.first_edge = edges;
    edges += node.edge_count;
    oldest = std::min(oldest, entry.order);
    newest = std::max(newest, entry.order);
    int32_t none = -1;
    for (const Edge& edge : node.edges()) {
      const int32_t operand = meet(edge.node.get());
      operands_.push_back(operand);
      none &= operand;
    }
    if (none < 0 || (node.extras && node.extras->hooks)) plain_ = false;
  }
  if (newest != 0) sort(oldest, newest);
}

// The orders are usually nearly consecutive, and then sort by placing.
void History::sort(uint64_t oldest, uint64_t newest) {
  const auto ends = std::ssize(sequence_);
  const auto count = static_cast<int32_t>(entries_.size());
  if (newest - oldest >= 8 * entries_.size()) {
    for (int32_t i = 0; i < count; ++i) {
      if (entries_[i].order != 0) sequence_.push_back(i);
    }
    std::sort(sequence_.begin() + ends, sequence_.end(),
              [&](int32_t a, int32_t b) { return entries_[a].order < entries_[b].order; });
    return;
  }
  sequence_.resize(ends + newest - oldest + 1, -1);
  int32_t* places = sequence_.data() + ends;
  for (int32_t i = 0; i < count; ++i) {
    if (entries_[i].order != 0) places[entries_[i].order - oldest] = i;
  }
  if (sequence_.size() != entries_.size()) std::erase(sequence_, -1);
}

}  // namespace finegrad
