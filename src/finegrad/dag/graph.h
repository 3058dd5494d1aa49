// An unstructured network as its user describes it, and the edits that give another one.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "finegrad/kernels/neurons.h"

namespace finegrad::dag {

using kernels::Activation;
using kernels::Aggregation;

// These throw ValueError, with the names that there are.
Activation activation_named(std::string_view name);
Aggregation aggregation_named(std::string_view name);

struct Edge {
  int64_t source;
  int64_t target;
  bool operator==(const Edge&) const = default;
};

// Its value is activation(bias + response * aggregation(weight * source, for each edge into it)).
// Without edges, a product is one and any other aggregation zero.
struct Unit {
  Activation activation = Activation::Identity;
  Aggregation aggregation = Aggregation::Sum;
  double response = 1;
  bool operator==(const Unit&) const = default;
};

// The first units are the inputs, whose entries have no effect, and the last are the outputs.
// Making a `Wiring` of it checks it.
struct Graph {
  int64_t n_inputs = 0;
  int64_t n_outputs = 0;
  std::vector<Edge> edges;
  std::vector<Unit> units;
  bool operator==(const Graph&) const = default;
};

// Units and edges are numbered in 32 bits, with room for the rows that gradients add.
inline constexpr int64_t kMostUnits = int64_t{1} << 29;
inline constexpr int64_t kMostEdges = int64_t{1} << 30;

// `n_units` if it is given, and otherwise as many as the edges name, or as the inputs and outputs
// need. Throws ValueError if the sizes are impossible.
int64_t count_units(int64_t n_inputs, int64_t n_outputs, std::span<const Edge> edges,
                    std::optional<int64_t> n_units = {});

// Hidden units with `activation`, and linear outputs.
Graph make_graph(int64_t n_inputs, int64_t n_outputs, std::vector<Edge> edges,
                 Activation activation = Activation::Tanh, std::optional<int64_t> n_units = {});

// Throws ValueError unless `graph` can take this many more units.
void check_new_units(const Graph& graph, int64_t count);

// For each edge and each unit after an edit, its number before; -1 if it is new.
struct Origins {
  std::vector<int64_t> edges;
  std::vector<int64_t> units;
};

struct Edit {
  Graph graph;
  Origins origins;
};

// What survives keeps its order. New edges go last, and new units just before the outputs.
Edit add_edges(const Graph& graph, std::span<const Edge> edges);
Edit add_units(const Graph& graph, std::span<const Unit> units);
// These throw ValueError for an edge that is missing, or a unit that is not a hidden one.
Edit remove_edges(const Graph& graph, std::span<const Edge> edges);
Edit remove_units(const Graph& graph, std::span<const int64_t> units);

}  // namespace finegrad::dag
