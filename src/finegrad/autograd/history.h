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
  size_t edge_count() const { return edge_count_; }

  // A node's position, or -1. Holds only until another history meets the node.
  int32_t find(const Node* node) const {
    return node != nullptr && has_met(*node) ? positions_[node->scratch] : -1;
  }

 private:
  struct Met {
    Node* node;
    uint64_t order;  // 0 where the history ends
  };

  bool has_met(const Node& node) const {
    return node.scratch < met_.size() && met_[node.scratch].node == &node;
  }
  void sort();

  uint64_t horizon_;
  size_t edge_count_ = 0;
  std::vector<Met> met_;  // a node's `scratch` is its place here
  std::vector<int32_t> positions_;
  std::vector<Node*> nodes_;
};

}  // namespace finegrad
