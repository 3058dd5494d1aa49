#include "finegrad/dag/graph.h"

#include <algorithm>
#include <numeric>
#include <string>
#include <unordered_map>

#include "finegrad/tensor/error.h"

namespace finegrad::dag {
namespace {

// A unit number this far past what the edges could connect is taken for a mistake.
constexpr int64_t kMostUnnamedUnits = int64_t{1} << 20;

template <class Kind>
Kind named(std::string_view what, std::string_view name, std::span<const char* const> names) {
  const auto found = std::ranges::find(names, name);
  if (found != names.end()) return static_cast<Kind>(found - names.begin());
  std::string all;
  for (const char* known : names) all += (all.empty() ? "" : ", ") + std::string(known);
  fail<ValueError>("DagNet: expected a known ", what, ", got '", name, "'. Use one of ", all, ".");
}

std::vector<int64_t> numbers_below(size_t count) {
  std::vector<int64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

// The graph of the units that `origins` lists, with those of its edges that are not `dropped`.
Edit rearrange(const Graph& graph, std::vector<int64_t> origins, const std::vector<bool>& dropped) {
  Edit edit{{graph.n_inputs, graph.n_outputs, {}, std::vector<Unit>(origins.size())}, {}};
  std::vector<int64_t> numbers(graph.units.size(), -1);
  for (int64_t unit = 0; unit < std::ssize(origins); ++unit) {
    if (origins[unit] < 0) continue;
    numbers[origins[unit]] = unit;
    edit.graph.units[unit] = graph.units[origins[unit]];
  }
  edit.origins.units = std::move(origins);
  for (int64_t i = 0; i < std::ssize(graph.edges); ++i) {
    const Edge edge{numbers[graph.edges[i].source], numbers[graph.edges[i].target]};
    if (edge.source < 0 || edge.target < 0 || (!dropped.empty() && dropped[i])) continue;
    edit.graph.edges.push_back(edge);
    edit.origins.edges.push_back(i);
  }
  return edit;
}

}  // namespace

Activation activation_named(std::string_view name) {
  return named<Activation>("activation", name == "linear" ? "identity" : name,
                           kernels::kActivationNames);
}

Aggregation aggregation_named(std::string_view name) {
  return named<Aggregation>("aggregation", name, kernels::kAggregationNames);
}

int64_t count_units(int64_t n_inputs, int64_t n_outputs, std::span<const Edge> edges,
                    std::optional<int64_t> n_units) {
  if (n_inputs < 0 || n_outputs < 1 || n_inputs > kMostUnits || n_outputs > kMostUnits - n_inputs) {
    fail<ValueError>("DagNet: expected n_inputs >= 0 and n_outputs >= 1, at most ", kMostUnits,
                     " together, got ", n_inputs, " and ", n_outputs, ".");
  }
  int64_t count = n_inputs + n_outputs;
  if (n_units) {
    if (*n_units >= count && *n_units <= kMostUnits) return *n_units;
    fail<ValueError>("DagNet: expected from ", count, " to ", kMostUnits, " units for ", n_inputs,
                     " inputs and ", n_outputs, " outputs, got ", *n_units, ".");
  }
  const int64_t limit = std::min(kMostUnits, count + 2 * std::ssize(edges) + kMostUnnamedUnits);
  for (const Edge& edge : edges) {
    const int64_t highest = std::max(edge.source, edge.target);
    if (highest >= limit) {
      fail<ValueError>("DagNet: the edge (", edge.source, ", ", edge.target,
                       ") is out of range: expected units numbered from 0 without large gaps. ",
                       "Renumber them, or give n_units.");
    }
    count = std::max(count, highest + 1);
  }
  return count;
}

Graph make_graph(int64_t n_inputs, int64_t n_outputs, std::vector<Edge> edges,
                 Activation activation, std::optional<int64_t> n_units) {
  std::vector<Unit> units(count_units(n_inputs, n_outputs, edges, n_units));
  std::fill(units.begin() + n_inputs, units.end() - n_outputs, Unit{activation});
  return {n_inputs, n_outputs, std::move(edges), std::move(units)};
}

void check_new_units(const Graph& graph, int64_t count) {
  const int64_t room = kMostUnits - std::ssize(graph.units);
  if (count >= 0 && count <= room) return;
  fail<ValueError>("add_units: expected a count from 0 to ", room, ", got ", count, ".");
}

Edit add_edges(const Graph& graph, std::span<const Edge> edges) {
  Edit edit{graph, {numbers_below(graph.edges.size()), numbers_below(graph.units.size())}};
  edit.graph.edges.insert(edit.graph.edges.end(), edges.begin(), edges.end());
  edit.origins.edges.resize(edit.graph.edges.size(), -1);
  return edit;
}

Edit add_units(const Graph& graph, std::span<const Unit> units) {
  std::vector<int64_t> origins = numbers_below(graph.units.size());
  origins.insert(origins.end() - graph.n_outputs, units.size(), -1);
  Edit edit = rearrange(graph, std::move(origins), {});
  std::ranges::copy_backward(units, edit.graph.units.end() - graph.n_outputs);
  return edit;
}

Edit remove_edges(const Graph& graph, std::span<const Edge> edges) {
  const int64_t n_units = std::ssize(graph.units);
  const auto key = [&](const Edge& edge) {
    const auto [low, high] = std::minmax(edge.source, edge.target);
    return low < 0 || high >= n_units ? -1 : edge.source * n_units + edge.target;
  };
  std::unordered_map<int64_t, bool> found(edges.size());
  for (const Edge& edge : edges) found[key(edge)] = false;
  std::vector<bool> dropped(graph.edges.size());
  for (size_t i = 0; i < dropped.size(); ++i) {
    const auto entry = found.find(key(graph.edges[i]));
    if (entry != found.end()) dropped[i] = entry->second = true;
  }
  for (const Edge& edge : edges) {
    if (found[key(edge)]) continue;
    fail<ValueError>("remove_edges: expected edges of the network, got (", edge.source, ", ",
                     edge.target, "), which it does not have.");
  }
  return rearrange(graph, numbers_below(graph.units.size()), dropped);
}

Edit remove_units(const Graph& graph, std::span<const int64_t> units) {
  std::vector<int64_t> origins = numbers_below(graph.units.size());
  const int64_t first_output = std::ssize(origins) - graph.n_outputs;
  for (const int64_t unit : units) {
    if (unit < graph.n_inputs || unit >= first_output) {
      fail<ValueError>("remove_units: expected hidden units, at least ", graph.n_inputs,
                       " and below ", first_output, ", got ", unit,
                       ". Inputs and outputs stay; remove their edges instead.");
    }
    origins[unit] = -1;
  }
  std::erase(origins, -1);
  return rearrange(graph, std::move(origins), {});
}

}  // namespace finegrad::dag
