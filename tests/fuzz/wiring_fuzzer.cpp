// A DagNet's stored wiring is refused with a ValueError, or gives tables that a sweep can follow
// and is stored again without a change.
//
// An input has a byte for each number: which entry to reshape, the three of `wiring_sizes`, the
// count of units, each unit's activation, aggregation and response, and then the ends of the edges.
#include <algorithm>
#include <cmath>

#include "finegrad/dag/state.h"
#include "finegrad/dag/wiring.h"
#include "finegrad/ops/compose.h"
#include "fuzz.h"

namespace finegrad::fuzz {
namespace {

int64_t number_in(char byte) {
  constexpr int64_t kExtremes[] = {INT64_MIN, INT64_MAX, int64_t{1} << 32, INT32_MAX, -1};
  const size_t code = static_cast<uint8_t>(byte);
  return 255 - code < std::size(kExtremes) ? kExtremes[255 - code] : static_cast<int64_t>(code);
}

NamedTensors state_in(const std::string& bytes) {
  size_t position = 0;
  const auto next = [&] { return position < bytes.size() ? number_in(bytes[position++]) : 0; };
  const int64_t damage = next();
  const std::vector<int64_t> sizes{next(), next(), next()};
  const int64_t n_units = next() & 255;
  std::vector<int64_t> functions;
  std::vector<double> responses;
  for (int64_t unit = 0; unit < n_units; ++unit) {
    functions.insert(functions.end(), {next(), next()});
    const int64_t response = next();
    responses.push_back(response == INT64_MIN ? NAN : static_cast<double>(response));
  }
  std::vector<int64_t> ends;
  while (position < bytes.size()) ends.insert(ends.end(), {next(), next()});
  NamedTensors state{{"wiring_sizes", tensor<int64_t>(sizes, {3})},
                     {"wiring_edges", tensor<int64_t>(ends, {std::ssize(ends) / 2, 2})},
                     {"wiring_functions", tensor<int64_t>(functions, {n_units, 2})},
                     {"wiring_response", tensor<double>(responses, {n_units})}};
  const Dims shapes[] = {{}, {0}, {1}, {3}, {0, 2}, {1, 2}, {2, 0}, {1, 1, 2}};
  if (damage >= 128 && damage < 192) {
    state[dag::kStateNames[damage & 3]] =
        zeros(shapes[damage >> 2 & 7], (damage & 32) != 0 ? DType::Int64 : DType::Float64);
  }
  return state;
}

void check_links(const dag::Wiring& wiring) {
  const dag::LinkTable& sources = wiring.sources;
  std::vector<int> uses(wiring.n_edges());
  for (int32_t row = 0; row < wiring.n_units(); ++row) {
    require(wiring.row_of.at(wiring.unit_of.at(row)) == row, "each unit has one row");
    for (int32_t k = sources.first.at(row); k < sources.first.at(row + 1); ++k) {
      const dag::Edge link{wiring.unit_of.at(sources.rows.at(k)), wiring.unit_of[row]};
      require(link == wiring.graph.edges.at(sources.edges.at(k)), "a link is its edge");
      require(sources.rows[k] < row, "a row reads only earlier ones");
      ++uses[sources.edges[k]];
    }
    for (int32_t k = wiring.readers.first.at(row); k < wiring.readers.first.at(row + 1); ++k) {
      const int32_t edge = wiring.readers.edges.at(k);
      require(wiring.graph.edges.at(edge).source == wiring.unit_of[row], "a reader reads its row");
      require(wiring.readers.rows.at(k) < wiring.grad_rows, "a term's gradient lies in the tile");
      ++uses[edge];
    }
  }
  require(std::ranges::count(uses, 2) == wiring.n_edges(), "each edge is followed once each way");
}

void check_groups(const dag::Wiring& wiring) {
  int32_t row = 0;
  for (const dag::Stage& stage : wiring.stages_for(true)) {
    for (int32_t i = stage.first_group; i < stage.last_group; ++i) {
      const dag::Group& group = wiring.groups.at(i);
      require(group.row == row && group.count > 0, "groups follow each other");
      require(group.total_row + group.count <= wiring.value_rows, "totals lie in the tile");
      row += group.count;
    }
  }
  require(row == wiring.n_units(), "the groups cover the units");
}

}  // namespace

std::vector<std::string> seeds() {
  return {{0, 1, 0, 1, 1, /*units*/ 0, 0, 1},
          {0,           1, 2, 1, 5, /*units*/ 0, 0, 1, 0, 0, 1, 1, 2, 3, 9, 5, 1, 0, 0, 1,
           /*edges*/ 0, 2, 1, 2, 2, 4,           0, 4, 2, 3}};
}

bool check(const std::string& bytes) {
  const NamedTensors state = state_in(bytes);
  std::optional<dag::Wiring> wiring;
  try {
    wiring.emplace(dag::graph_in(state));
  } catch (const ValueError&) {
    return false;
  }
  check_links(*wiring);
  check_groups(*wiring);
  require(dag::graph_in(dag::state_of(wiring->graph)) == wiring->graph, "storing keeps the graph");
  return true;
}

}  // namespace finegrad::fuzz
