// The nodes behind some tensors, numbered in the order in which they were found.
#pragma once

#include <span>

#include "finegrad/tape/tensor.h"
#include "finegrad/tensor/pool_vector.h"

namespace finegrad {

class History {
 public:
  // What a pass over the history mostly needs, so that it can leave the node out of the cache.
  struct Entry {
    Node* node;
    uint64_t order;       // the node's plus 1, or 0 where the history ends
    uint32_t first_edge;  // in `operands`
    uint32_t edge_count;  // 0 where the history ends
    bool has_extras;      // as every leaf that keeps a gradient has
  };

  // Does not look behind nodes whose order is below `horizon`.
  explicit History(std::span<const Tensor> outputs, uint64_t horizon = 0);

  const PoolVector<Entry>& entries() const { return entries_; }
  // The nodes' numbers: first those at which the history ends, then the others from the oldest on.
  const PoolVector<int32_t>& sequence() const { return sequence_; }
  // Whether every other node has an edge to some node, and no hook: all then lead to an end.
  bool is_plain() const { return plain_; }
  // For each of an entry's edges, the number of its node or -1.
  std::span<int32_t> operands(const Entry& entry) {
    return {operands_.data() + entry.first_edge, entry.edge_count};
  }

  // A node's number, or -1. Holds only until another history meets the node.
  int32_t find(const Node* node) const {
    const bool here =
        node != nullptr && node->scratch < entries_.size() && entries_[node->scratch].node == node;
    return here ? static_cast<int32_t>(node->scratch) : -1;
  }

 private:
  void sort(uint64_t oldest, uint64_t newest);

  bool plain_ = true;
  PoolVector<Entry> entries_;
  PoolVector<int32_t> operands_;
  PoolVector<int32_t> sequence_;
};

}  // namespace finegrad
