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
    if (batch.overwrites) return Write::Store;
    return task(batch).write == Write::Sum && batch.ordered ? Write::Add : task(batch).write;
  }
  Spread spread(const Batch& batch, Id slot, Place Operand::* part = &Operand::data);
  // By a stride if the positions are evenly spaced from 0, and otherwise by a table.
  Axis axis(std::span<const int64_t> positions);
  // Kept once in the program, so equal tables have one address.
  const int64_t* table(std::span<const int64_t> positions);
  // Whether no two lanes write the same element of the first output.
  bool lanes_write_apart(const Batch& batch) const;
  // How many terms and outputs read each name of a formula.
  const std::vector<Id>& uses(Id formula);

  // A batch's operands and then their shifts, and the body that an earlier batch got if it differed
  // only in where they start.
  struct Operands {
    std::span<const Spread> spreads;
    size_t starts;  // in `Program::starts`
    Id& body;       // in `Program::loops` or `Program::products`; kNoId until the caller makes it
  };
  Operands operands(const Batch& batch);

 private:
  IdTable table_ids_, form_ids_;
  std::vector<std::vector<int64_t>> forms_;
  std::vector<Id> bodies_;
  std::vector<std::vector<Id>> uses_;
  std::vector<Spread> spreads_;
  std::vector<int64_t> positions_, form_;
};

LoopStep lower_loop(Lowering& lowering, const Batch& batch);

// Appends the batch to a run of scalar ops, unless it is better off in a loop.
bool lower_scalars(Lowering& lowering, const Batch& batch);

ProductStep lower_product(Lowering& lowering, const Batch& batch);

// The ops that work out a formula on each tile of `loop`. If `in_order`, writes to the first output
// that meet must happen row by row.
void lower_formula(Lowering& lowering, const Batch& batch, bool in_order, Loop& loop);

// The op that combines two values as `write` does.
Op combining_op(Write write);

}  // namespace finegrad::plan
