// A graph as the tensors of a state_dict, the same from C++ and from Python.
//
//   wiring_sizes      int64 [3]         the format's version, n_inputs, n_outputs
//   wiring_edges      int64 [E, 2]      source, target
//   wiring_functions  int64 [units, 2]  the numbers of the activation and the aggregation
//   wiring_response   float64 [units]
#pragma once

#include "finegrad/dag/graph.h"
#include "finegrad/io/named_tensors.h"

namespace finegrad::dag {

inline constexpr const char* kStateNames[] = {"wiring_sizes", "wiring_edges", "wiring_functions",
                                              "wiring_response"};

NamedTensors state_of(const Graph& graph);
// Ignores other entries. Throws ValueError if one is missing or malformed.
Graph graph_in(const NamedTensors& state);
// Throws ValueError unless a network with the inputs and outputs of `own` can load `loaded`.
void check_same_ends(const Graph& own, const Graph& loaded);

Tensor edge_tensor(std::span<const Edge> edges);
// Throws ValueError, naming `op`, unless they are integers [E, 2].
std::vector<Edge> edges_in(std::string_view op, const Tensor& pairs);

}  // namespace finegrad::dag
