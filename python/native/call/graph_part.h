// The state behind the nodes that graph.h describes. graph.cpp builds it, and graph_backward.cpp
// runs it.
#pragma once

#include <map>

#include "finegrad/autograd/components.h"
#include "native/call/graph.h"

namespace finegrad::python {

struct GraphPart {
  std::vector<Tensor> outputs;  // by level; undefined once a backward pass has spent them
  std::vector<int32_t> levels;
  std::vector<Ref<Node>> leaves;    // each has a `Source`
  std::vector<Remembered> results;  // the earlier ones, then its own by level
  // Where each level starts among the outputs and among the results, and where the last ends.
  std::vector<size_t> first_output, first_result;
  std::shared_ptr<Watches> watches;
  bool exclusive = false;
  nb::object device;                // of its call; null for the CPU
  std::vector<size_t> host_inputs;  // if it has one: those after the part that are on the CPU

  // A gradient's tape leads into that of the part which gave it. Hooks and custom functions there
  // must see their whole gradient at once, so that part sweeps for both if the pass reaches it.
  struct Start {
    std::vector<Tensor> outputs, seeds;
  };
  nb::object parent;                  // as in `Inheritance`
  std::map<int64_t, Start> deferred;  // by backward pass
  int64_t last_pass = -1;
  // Of the only output of a call, until the first sweep. Nothing else can reach its nodes.
  std::optional<History> history;

  size_t earlier_count() const { return first_result[0]; }
  // The first node's inputs are this part, then these: each leaf or else one that stands in for
  // none, then the earlier results.
  size_t leaf_inputs() const { return std::max<size_t>(leaves.size(), 1); }
};

void bind_graph_backward(nb::module_& module, nb::class_<GraphPart>& part);

}  // namespace finegrad::python
