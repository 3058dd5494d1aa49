// A checked graph, laid out for evaluation. It never changes, so threads and plans can share it.
//
// Each unit has a row in a tile. Rows go by level, which is one more than that of a unit's deepest
// source, and the units that no output depends on come after all the others.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "finegrad/dag/graph.h"

namespace finegrad::dag {

// Consecutive rows that are computed alike. Only plain sums may read each other.
struct Group {
  int32_t row;
  int32_t count;
  Activation activation;
  // Sum also for a mean, which only has another gain, and for a choice among no terms.
  Aggregation aggregation;
  bool is_output;
  // Where the totals are kept, after the units' rows; `row` if no gradient reads them.
  int32_t total_row;
  // Where the terms' gradients go, after the units' rows; `row` if they are the totals' own.
  int32_t term_row;
};

// Consecutive groups: one wide level, whose groups threads can share, or any narrow ones.
struct Stage {
  int32_t first_group;
  int32_t last_group;
  bool is_wide;
  int64_t work;  // for each sample, in edges
};

// The links of all rows; those of row i run from first[i] up to first[i + 1].
struct LinkTable {
  std::vector<int32_t> first, rows, edges;
};

class Wiring {
 public:
  // What to call a unit in a message.
  using Namer = std::function<std::string(int64_t unit)>;

  // Takes time linear in the graph. Throws ValueError for a cycle, an edge into an input, and an
  // edge that is repeated or out of range.
  explicit Wiring(Graph given, const Namer& name = {});

  int64_t n_units() const { return std::ssize(graph.units); }
  int64_t n_edges() const { return std::ssize(graph.edges); }
  // The first stage is the inputs.
  std::span<const Stage> stages_for(bool all_units) const {
    return std::span(stages).first(all_units ? stages.size() : needed_stages);
  }
  // For each edge, the standard deviation of its first weight: one over the root of the number of
  // edges into its target.
  std::vector<double> initial_spreads() const;

  Graph graph;

  std::vector<int32_t> row_of;   // by unit
  std::vector<int32_t> unit_of;  // by row
  std::vector<int32_t> levels;   // by row
  std::vector<double> gains;     // by row
  std::vector<Group> groups;
  std::vector<Stage> stages;
  size_t needed_stages = 0;  // by the outputs

  // The rows that a row reads, in the order of its edges.
  LinkTable sources;
  // The rows that hold the gradients of the terms that read a row.
  LinkTable readers;
  // By row: where those of its readers end that an output depends on.
  std::vector<int32_t> needed_readers_end;

  int64_t value_rows = 0;  // in a tile of the forward pass
  int64_t grad_rows = 0;   // and of the backward pass
};

using SharedWiring = std::shared_ptr<const Wiring>;

}  // namespace finegrad::dag
