// The nodes behind some tensors, oldest first.
#pragma once

#include <span>
#include <vector>

#include "finegrad/tape/tensor.h"

namespace finegrad {

class History {
 public:
  // Leaves out nodes whose order is below `since`.
  explicit History(std::span<const Tensor> outputs, uint64_t since = 0);

  const std::vector<Node*>& nodes() const { return nodes_; }

  // A node's position, or -1. Holds only until another history meets the node.
  int32_t find(const Node* node) const {
    const bool here = node != nullptr && node->scratch < nodes_.size() && nodes_[node->scratch] == node;
    return here ? static_cast<int32_t>(node->scratch) : -1;
  }

 private:
  void sort();

  std::vector<Node*> nodes_;
};

}  // namespace finegrad
