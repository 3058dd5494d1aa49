// The order that tasks must keep.
#pragma once

#include "finegrad/plan/digraph.h"
#include "finegrad/plan/graph.h"

namespace finegrad::plan {

// Vertices are the tasks, then joins: a join stands for two vertices and does nothing, so that a
// reader of a long sum needs one arc, not one for each term.
struct Dependences {
  std::vector<Arc> strict;  // `to` runs in a later step
  std::vector<Arc> weak;    // `to` runs in a later step, or in a later lane of the same
  std::vector<Id> depth;    // for each vertex, the most strict arcs on a path to it
};

Dependences find_dependences(const Graph& graph);

}  // namespace finegrad::plan
