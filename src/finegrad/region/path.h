// One recorded way through a region.
//
// A region is a piece of code that is called many times and may branch on its data. Reading order:
// `path_recorder` records one call as a path; `path_tree` merges paths that start alike; `segment`
// plans the stretch between two branches for a block of calls; `lane_run` takes a batch of calls
// through the tree; `derivative` differentiates it; `region` joins these to tensors.
#pragma once

#include <vector>

#include "finegrad/trace/trace.h"

namespace finegrad::region {

// The trace's first buffers are the inputs, each dense, and nothing writes them.
struct Path {
  Path(Trace recorded, std::vector<Layout> input_layouts, std::vector<Id> output_buffers,
       size_t outcome_number);

  std::span<const Access> accesses(const Instruction& of) const {
    return {trace.accesses.data() + of.first, size_t{of.outputs} + of.inputs};
  }
  int64_t bytes(Id buffer) const {
    return trace.buffers[buffer].size * size_of(trace.buffers[buffer].dtype);
  }
  // What a constant buffer starts as.
  std::span<const std::byte> constant(Id buffer) const {
    return std::span(trace.constants).subspan(trace.buffers[buffer].index, bytes(buffer));
  }
  // The buffer that its check number `check` compares with.
  Id expected(size_t check) const { return accesses(trace.instructions[checks[check]])[1].buffer; }

  Trace trace;
  std::vector<Layout> inputs;
  std::vector<Id> outputs;
  size_t outcome;               // paths with one outcome have outputs of the same kinds
  std::vector<Id> checks;       // their positions among the instructions
  std::vector<Id> first_write;  // of each buffer; kNoId if there is none
  int64_t work = 0;             // in the units of `kernels::threads_for`
  bool needs_host = false;
};

// How many checks both paths pass alike before they part, or before one ends.
size_t common_checks(const Path& a, const Path& b);

// Whether both do the same up to their check number `check`, and differ there only in what they
// expect.
bool part_at(const Path& a, const Path& b, size_t check);

}  // namespace finegrad::region
