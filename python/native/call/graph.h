// A part of the tape as one node of PyTorch's graph.
#pragma once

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

// Torch tensors on the memory of `outputs`, whose histories lead through the tape to the torch
// tensors behind its leaves. Each output requires a gradient. With `exclusive`, a backward pass
// frees the saved values that it reads. PyTorch's gradient mode must be on.
std::vector<nb::object> attach(std::span<const Tensor> outputs,
                               const std::shared_ptr<Watches>& watches, bool exclusive);

// The tape's value of a torch tensor that `attach` gave, followed by the other outputs of its node,
// and the node's edges for those. Empty for any other tensor.
struct Siblings {
  std::vector<Tensor> values;
  nb::list edges;
};
Siblings siblings_of(nb::handle real);

void bind_graph(nb::module_& module);

}  // namespace finegrad::python
