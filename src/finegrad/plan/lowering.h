// What the files that turn batches into steps share.
#pragma once

#include "finegrad/plan/graph.h"

namespace finegrad::plan {

// The arena has this much room after its constants for the temporaries of scalar steps.
inline constexpr int64_t kScalarScratchBytes = 512;

// One operand of a batch, across its lanes.
struct Spread {
  Address start;  // of the first lane
  DType dtype;
  int64_t pitch;
  const Pattern* pattern;
  Axis lanes;
};

class Lowering {
 public:
  Lowering(const Graph& graph, Program& program) : graph(graph), program(program) {}

  const Graph& graph;
  Program& program;

  const Task& task(const Batch& batch) const { return graph.tasks[batch.lanes[0]]; }
  Write write(const Batch& batch) const {
    return batch.overwrites ? Write::Store : task(batch).write;
  }
  Spread spread(const Batch& batch, Id slot, Place Operand::* part = &Operand::data);
  // By a stride if the positions are evenly spaced from 0, and otherwise by a table.
  Axis axis(std::vector<int64_t> positions);
  // Whether no two lanes write the same element of the first output.
  bool lanes_write_apart(const Batch& batch) const;
};

LoopStep lower_loop(Lowering& lowering, const Batch& batch);

// Appends the batch to a run of scalar ops, unless it is better off in a loop.
bool lower_scalars(Lowering& lowering, const Batch& batch);

ProductStep lower_product(Lowering& lowering, const Batch& batch);

// The ops that work out a formula on each tile of `step`, whose streams are the task's operands and
// then their shifts.
void lower_formula(const Graph& graph, const Task& task, Write write,
                   std::span<const int64_t> pitches, LoopStep& step);

// The op that combines two values as `write` does.
Op combining_op(Write write);

}  // namespace finegrad::plan
