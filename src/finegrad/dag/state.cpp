#include "finegrad/dag/state.h"

#include "finegrad/ops/compose.h"

namespace finegrad::dag {
namespace {

constexpr int64_t kVersion = 1;
constexpr std::string_view kLoad = "load_state_dict";

// A size of -1 in `shape` stands for any.
const Tensor& entry(const NamedTensors& state, const char* name, DType dtype, Dims shape) {
  const auto found = state.find(name);
  if (found == state.end() || !found->second.defined()) {
    fail<ValueError>(kLoad, ": the \"", name, "\" of a DagNet's wiring is missing.");
  }
  const Tensor& value = found->second;
  if (shape[0] < 0 && value.rank() > 0) shape[0] = value.size(0);
  if (!(value.shape() == shape) || category(value.dtype()) != category(dtype)) {
    fail<ValueError>(kLoad, ": expected ", name_of(dtype), " ", shape, " for a DagNet's \"", name,
                     "\", got ", name_of(value.dtype()), " ", value.shape(), ".");
  }
  return value;
}

template <class Kind>
Kind numbered(std::string_view what, int64_t number, int64_t count) {
  if (number >= 0 && number < count) return static_cast<Kind>(number);
  fail<ValueError>(kLoad, ": expected the number of an ", what, ", below ", count, ", got ", number,
                   ". The state is damaged, or comes from a newer finegrad.");
}

}  // namespace

Tensor edge_tensor(std::span<const Edge> edges) {
  static_assert(sizeof(Edge) == 2 * sizeof(int64_t));
  return from_bytes(edges.data(), {std::ssize(edges), 2}, DType::Int64);
}

std::vector<Edge> edges_in(std::string_view op, const Tensor& pairs) {
  if (pairs.numel() == 0 && pairs.rank() > 0 && pairs.size(0) == 0) return {};
  if (!is_integer(pairs.dtype()) || pairs.rank() != 2 || pairs.size(1) != 2) {
    fail<ValueError>(op,
                     ": expected edges as [E, 2] integers, a (source, target) in each row, got ",
                     name_of(pairs.dtype()), " ", pairs.shape(), ".");
  }
  const std::vector<int64_t> numbers = pairs.values<int64_t>();
  std::vector<Edge> edges(pairs.size(0));
  for (size_t i = 0; i < edges.size(); ++i) edges[i] = {numbers[2 * i], numbers[2 * i + 1]};
  return edges;
}

NamedTensors state_of(const Graph& graph) {
  std::vector<int64_t> functions;
  std::vector<double> responses;
  for (const Unit& unit : graph.units) {
    functions.push_back(static_cast<int64_t>(unit.activation));
    functions.push_back(static_cast<int64_t>(unit.aggregation));
    responses.push_back(unit.response);
  }
  return {{"wiring_sizes", tensor<int64_t>({kVersion, graph.n_inputs, graph.n_outputs})},
          {"wiring_edges", edge_tensor(graph.edges)},
          {"wiring_functions", tensor<int64_t>(functions, {std::ssize(responses), 2})},
          {"wiring_response", tensor<double>(responses, {std::ssize(responses)})}};
}

Graph graph_in(const NamedTensors& state) {
  const auto sizes = entry(state, "wiring_sizes", DType::Int64, {-1}).values<int64_t>();
  if (!sizes.empty() && sizes[0] > kVersion) {
    fail<ValueError>(kLoad, ": expected a DagNet's wiring of format ", kVersion, ", got format ",
                     sizes[0], ". Load it with the newer finegrad that saved it.");
  }
  if (sizes.size() != 3 || sizes[0] != kVersion) {
    fail<ValueError>(kLoad, ": expected a DagNet's \"wiring_sizes\" to be [", kVersion,
                     ", n_inputs, n_outputs]. The state is damaged.");
  }
  const auto functions = entry(state, "wiring_functions", DType::Int64, {-1, 2}).values<int64_t>();
  const auto responses =
      entry(state, "wiring_response", DType::Float64, {std::ssize(functions) / 2}).values<double>();
  Graph graph{
      sizes[1], sizes[2], edges_in(kLoad, entry(state, "wiring_edges", DType::Int64, {-1, 2})), {}};
  for (size_t unit = 0; unit < responses.size(); ++unit) {
    graph.units.push_back(
        {numbered<Activation>("activation", functions[2 * unit], kernels::kActivationCount),
         numbered<Aggregation>("aggregation", functions[2 * unit + 1],
                               std::ssize(kernels::kAggregationNames)),
         responses[unit]});
  }
  return graph;
}

void check_same_ends(const Graph& own, const Graph& loaded) {
  if (own.n_inputs == loaded.n_inputs && own.n_outputs == loaded.n_outputs) return;
  fail<ValueError>(kLoad, ": expected a DagNet of ", own.n_inputs, " inputs and ", own.n_outputs,
                   " outputs, got one of ", loaded.n_inputs, " and ", loaded.n_outputs,
                   ". Load it into a network of those sizes, which may have no edges.");
}

}  // namespace finegrad::dag
