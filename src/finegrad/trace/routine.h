// Work that the planner cannot see into: a scan, a factorisation, an op run by PyTorch.
#pragma once

#include <span>
#include <string_view>

#include "finegrad/tensor/view.h"

namespace finegrad {

// One argument of several calls. Each call's starts `table[lane]` elements after the first's or,
// without a table, `lane * stride`.
struct LaneArray {
  Array first;
  int64_t stride = 0;
  const int64_t* table = nullptr;

  Array operator[](int64_t lane) const {
    const int64_t start = table != nullptr ? table[lane] : lane * stride;
    return {first.data + start * size_of(first.dtype), first.layout, first.dtype};
  }
};

// A plan keeps a routine and runs it at each replay, so it holds no tensor of any one call. Calls
// of one routine object with equal layouts are batched into one step.
class Routine {
 public:
  virtual ~Routine() = default;
  virtual std::string_view name() const = 0;

  // Fills `outputs` from `inputs`. Sizes are those recorded; at a replay strides may differ. An
  // exception at a replay abandons it, and the call runs eagerly.
  virtual void run(std::span<const Array> outputs, std::span<const Array> inputs) const = 0;

  // The calls of one step. By default they run in turn.
  virtual void run_lanes(int64_t count, std::span<const LaneArray> outputs,
                         std::span<const LaneArray> inputs) const;

  // What one call costs, if that is known, in the units of `kernels::threads_for`.
  virtual int64_t work() const { return 0; }
  // Whether it takes a lock of the host's, and so must stay on the thread that runs the plan.
  virtual bool needs_host() const { return false; }

  // Whether it has an effect besides its outputs, such as drawing random numbers. Such routines
  // keep their order, and run even if nothing reads them.
  virtual bool has_effects() const { return false; }
};

}  // namespace finegrad
