// What a node's backward rule works with: its gradient, its saved values and its operands'
// gradients.
//
// A gradient is a flat buffer laid out like the storage of the node's values, and a view's gradient
// is the same view of it. Buffers may be shared until one is written.
#pragma once

#include <unordered_map>
#include <vector>

#include "finegrad/ops/product_queue.h"
#include "finegrad/ops/record.h"

namespace finegrad {

// The state of one sweep. Gradients are numbered by slot.
struct Gradients {
  static constexpr int32_t kUnwanted = -1;

  std::vector<Ref<Root>> buffers;
  std::unordered_map<int32_t, std::vector<Tensor>> parcels;  // for nodes with several outputs
  ProductQueue products;
  bool create_graph = false;
  // The sweep is on the tape or in a trace, so rules must go through ops and primitives.
  bool recorded = false;

  // The buffer of a slot, for writing: zeros if it had none, and no longer shared.
  Root& writable(int32_t slot, const Node& node);
  // Adds `gradient` to the part of a slot that `edge` names; either may broadcast.
  void add(int32_t slot, const Edge& edge, const Tensor& gradient);
  // Adds a whole buffer.
  void add(int32_t slot, Node& node, Ref<Root> buffer);
};

// Whether nothing else can see this buffer.
inline bool is_exclusive(const Root& buffer) {
  return buffer.refs == 1 && buffer.storage->refs == 1 && !buffer.storage->lent;
}

// Where a kernel puts an operand's gradient, and whether it must add to what is there.
struct GradientRow {
  std::byte* data = nullptr;
  bool add = false;
};

class Backward {
 public:
  Backward(Gradients& sweep, Node& node, int32_t slot, const int32_t* targets)
      : sweep(sweep), node(node), slot(slot), targets_(targets) {}

  Gradients& sweep;
  Node& node;
  const int32_t slot;

  Ref<Root>& buffer() const { return sweep.buffers[slot]; }
  // The gradient of what this node produced.
  Tensor grad() const { return {buffer(), node.layout, node.offset}; }

  bool wants(size_t operand) const { return targets_[operand] != Gradients::kUnwanted; }
  int32_t target_slot(size_t operand) const { return targets_[operand]; }
  Edge& edge(size_t operand) const { return node.edges()[operand]; }
  void add(size_t operand, const Tensor& gradient) const {
    sweep.add(targets_[operand], edge(operand), gradient);
  }
  // An operand's gradient so far, to add to in place.
  Tensor target(size_t operand) const;
  // The same for a kernel, if the operand is contiguous and the sweep is not recorded.
  GradientRow row(size_t operand) const;

  // Saved values: without history, or with that of an operand or of the result if the sweep
  // creates a graph.
  Tensor saved(size_t index) const;
  Tensor saved_operand(size_t index, size_t operand) const;
  Tensor saved_result(size_t index) const;

 private:
  const int32_t* targets_;
};

}  // namespace finegrad
