// How several results hang together: which can run backward apart, and which feed others.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "finegrad/autograd/history.h"

namespace finegrad {

// Outputs whose histories meet in something other than a leaf, and the leaves behind them.
struct Component {
  std::vector<size_t> outputs;
  std::vector<Ref<Node>> leaves;
  // For each output, a number above those of the outputs that it was computed from.
  std::vector<int32_t> levels;
  std::vector<size_t> passed;           // the `earlier` tensors that it was computed from
  std::optional<History> history = {};  // if it is the only part, and has one output
};

// Splits the outputs that require a gradient into parts that can run backward apart. Nodes whose
// order is below `horizon` count as leaves.
std::vector<Component> components(std::span<const Tensor> outputs, uint64_t horizon = 0,
                                  std::span<const Tensor> earlier = {});

// The payload of an output of a hub node that stands for a whole tape, as a replay's does.
struct Folded : Payload {
  // A view of one of the hub's operands that the tape used.
  struct Use {
    size_t operand;
    Lineage lineage;
  };

  int32_t level = 0;  // as in `Component`
  size_t position = 0;
  std::vector<Use> uses;

  // That tape, on the nodes of the hub's operands. Gives the node of each output by its position.
  virtual std::vector<Ref<Node>> unfold(Node& hub) const = 0;
};

inline const Folded* as_folded(const Node& node) {
  return dynamic_cast<const Folded*>(node.payload());
}

}  // namespace finegrad
