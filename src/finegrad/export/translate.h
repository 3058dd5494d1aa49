// Batches a trace as the planner does, and writes each step as PyTorch's ops.
#pragma once

#include "finegrad/export/blocks.h"
#include "finegrad/plan/compile.h"

namespace finegrad::exporting {

struct Order {
  // For each input of the trace; the offset is its address among the blocks.
  std::vector<plan::Location> inputs;
  std::vector<Id> results;  // buffers of the trace
  // The results that PyTorch's autograd will differentiate, if it is to.
  std::vector<bool> is_differentiated = {};
};

// The address of each result, whose elements follow it without gaps.
Shape translate(const plan::Source& source, const Order& order, Blocks& blocks);

// Where a tensor of its own is an input. Lanes that read small ones share a step, which stacks
// them; a large one is not worth copying.
plan::Location input_location(int64_t address, int64_t size, Id number);

// The buffers that are the trace's inputs, in their order.
std::vector<TraceBuffer> inputs_of(const Trace& trace);

}  // namespace finegrad::exporting
