// The reverse sweep, and the leaves at which it ends.
#pragma once

#include <functional>
#include <span>

#include "finegrad/tape/tensor.h"

namespace finegrad {

struct GradOptions {
  bool retain_graph = false;  // otherwise the nodes visited free their saved values
  bool create_graph = false;  // gives the gradients a history of their own; retains the graph
};

// The gradient of each of `inputs`, or an undefined tensor where none reaches it. Only nodes
// between the two lists are visited. `seeds` has a gradient for each output, which is never
// modified; an undefined seed leaves its output out, and no seeds at all means ones for outputs of
// one element.
std::vector<Tensor> grad(std::span<const Tensor> outputs, std::span<const Tensor> inputs,
                         std::span<const Tensor> seeds = {}, GradOptions options = {});

// Adds to the gradient of every leaf that `outputs` depend on.
void backward(std::span<const Tensor> outputs, std::span<const Tensor> seeds = {},
              GradOptions options = {});

// What a leaf's node keeps. A host derives from it to remember which of its tensors this is.
struct Leaf : Payload {
  Tensor grad;
  // Stands for a host's tensor that has a history of its own, so it may be written in place.
  bool has_history = false;
};

// The memory of `x` under a new leaf. If elements of `x` overlap, it is a copy instead.
Tensor make_leaf(const Tensor& x, std::shared_ptr<Leaf> leaf = std::make_shared<Leaf>());

// Null unless `node` is a leaf's.
Leaf* as_leaf(const Node* node);

// An output to sweep from that keeps no values alive, since a sweep reads only its edge.
Tensor without_values(const Edge& edge);

// `grad` for whole leaves, named by their nodes. Each gradient has its leaf's shape and strides,
// and may share memory with a seed or with another.
std::vector<Tensor> leaf_gradients(std::span<const Tensor> outputs,
                                   std::span<const Ref<Node>> leaves, std::span<const Tensor> seeds,
                                   GradOptions options);

// Sees a tensor's gradient before it flows on, and returns another or an undefined tensor.
using Hook = std::function<Tensor(const Tensor&)>;

// Returns a function that removes the hook. A call that adds one is not replayed.
std::function<void()> add_hook(const Tensor& x, Hook hook);

}  // namespace finegrad
