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

// How a tape came about.
enum class Origin : uint8_t {
  Replay,
  Shared,     // by ops, and a plan or another node of PyTorch's may reach it too
  Exclusive,  // by ops, and a backward pass may free the saved values that it reads
};

// Torch tensors on the memory of `outputs`, whose histories lead through the tape to the torch
// tensors behind its leaves. Each output requires a gradient. PyTorch's gradient mode must be on.
std::vector<nb::object> attach(std::span<const Tensor> outputs,
                               const std::shared_ptr<Watches>& watches, Origin origin);

// What a torch tensor was on the tape, before a body handed it over.
struct Past {
  Tensor value;
};

// The outputs of the part of a tape behind one of PyTorch's nodes; undefined once they are spent.
const std::vector<Tensor>& outputs_of(nb::handle node);

void bind_graph(nb::module_& module);

}  // namespace finegrad::python
