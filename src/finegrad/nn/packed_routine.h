// Routines for code that knows only row-major memory.
#pragma once

#include "finegrad/trace/routine.h"

namespace finegrad {

class PackedRoutine : public Routine {
 public:
  // Passes copies in place of the arrays that are not contiguous.
  void run(std::span<const Array> outputs, std::span<const Array> inputs) const final;

 private:
  // Whether it writes every element of its outputs, which then need not be cleared.
  virtual bool fills_outputs() const { return false; }
  // Every array is contiguous, and the outputs hold zeros unless it fills them.
  virtual void run_packed(std::span<const Array> outputs, std::span<const Array> inputs) const = 0;
};

}  // namespace finegrad
