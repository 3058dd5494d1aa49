// The nodes behind some tensors, oldest first.
#pragma once

#include <span>
#include <vector>

#include "finegrad/tape/tensor.h"

namespace finegrad {

class History {
 public:
  // Does not look behind nodes whose order is below `horizon`.
  explicit History(std::span<const Tensor> outputs, uint64_t horizon = 0);

  // Whether the history ends at this node. Such nodes come first, in no order.
  bool ends_at(const Node& node) const { return node.edge_count == 0 || node.order < horizon_; }

  const std::vector<Node*>& nodes() const { return nodes_; }

  // A node's position, or -1. Holds only until another history meets the node.
  int32_t find(const Node* node) const {
    const bool here =
        node != nullptr && node->scratch < nodes_.size() && nodes_[node->scratch] == node;
    return here ? static_cast<int32_t>(node->scratch) : -1;
  }

 private:
  void sort();

  uint64_t horizon_;
  std::vector<Node*> nodes_;
};

}  // namespace finegrad
