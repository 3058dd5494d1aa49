// A part of the tape as nodes of PyTorch's graph.
//
// Outputs that share a history have one node, unless some were computed from others. Each level of
// them then has a node, whose inputs are the results of the level below. Those nodes only collect
// seeds for one sweep at the end, unless a hook, `retain_grad` or `autograd.grad` watches a result:
// then the sweep stops at each level and sends that result its gradient through PyTorch.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "native/call/pytorch.h"

namespace finegrad::python {

// Memory that the tape has saved and that PyTorch can write.
struct Watch {
  Ref<Storage> storage;
  nb::object alias;  // has the version counter
  int64_t version;
};
using Watches = std::vector<Watch>;

// How a tape came about.
enum class Origin : uint8_t {
  Shared,     // a plan or another node of PyTorch's may reach it too
  Exclusive,  // a backward pass may free the saved values that it reads
};

// A torch tensor with a history that a call hands over, and what it was on the tape.
struct Result {
  Tensor value;
  nb::object real;
  bool was_written = false;  // so that the gradient of its base passes through it
  bool is_exact = true;   // the tape can tell its uses from those of the tensors that it overlaps
  nb::object owner = {};  // what the caller gets instead, if `real` is a view that encodes that
};

// The same, for as long as its graph lasts.
struct Remembered {
  Tensor value;
  bool is_exact;
  int64_t version;
  std::vector<nb::object> watchers;  // weak references: to it, to its base, to their hooks
};

// What a backward pass that creates a graph passes on to that graph.
struct Inheritance {
  std::shared_ptr<Watches> watches;
  std::vector<Remembered> results;
  nb::object parent;  // its first node, weakly, if its tape runs the user's code

  // Those whose torch tensors still live, with the history that they had.
  std::vector<Result> live_results() const;
};

// Is given the torch tensor for an output, and gives the results that it makes of that.
using Delivery = std::function<std::vector<Result>(size_t output, nb::object real)>;

// Makes torch tensors on the memory of `outputs`, whose histories lead through the tape to the
// torch tensors behind its leaves, and to those of `earlier` that they were computed from. Each
// output requires a gradient. PyTorch's gradient mode must be on.
void attach(std::span<const Tensor> outputs, std::span<const Result> earlier,
            const std::shared_ptr<Watches>& watches, Origin origin, nb::handle parent,
            const Delivery& deliver);

void bind_graph(nb::module_& module);

}  // namespace finegrad::python
