// Routines for code that knows only row-major memory.
#pragma once

#include "finegrad/trace/routine.h"

namespace finegrad {

class PackedRoutine : public Routine {
 public:
  // Passes copies in place of the arrays that are not contiguous.
  void run(std::span<const Array> outputs, std::span<const Array> inputs) const final;

 private:
  // Whether it has no use for the zeros in its outputs.
  virtual bool fills_outputs() const { return false; }
  // Every array is contiguous, and the outputs hold zeros.
  virtual void run_packed(std::span<const Array> outputs, std::span<const Array> inputs) const = 0;
};

}  // namespace finegrad
