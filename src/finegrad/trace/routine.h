// Work that the planner cannot see into: a scan, a factorisation, an op run by PyTorch.
#pragma once

#include <span>
#include <string_view>

#include "finegrad/tensor/view.h"

namespace finegrad {

// A plan keeps a routine and runs it at each replay, so it holds no tensor of any one call. Calls
// of one routine object with equal layouts are batched into one step.
class Routine {
 public:
  virtual ~Routine() = default;
  virtual std::string_view name() const = 0;

  // Fills `outputs` from `inputs`. Sizes are those recorded; at a replay strides may differ. An
  // exception at a replay abandons it, and the call runs eagerly.
  virtual void run(std::span<const Array> outputs, std::span<const Array> inputs) const = 0;

  // Whether it has an effect besides its outputs, such as drawing random numbers. Such routines
  // keep their order, and run even if nothing reads them.
  virtual bool has_effects() const { return false; }
};

}  // namespace finegrad
