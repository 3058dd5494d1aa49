// A routine that runs one of PyTorch's ops.
#pragma once

#include <nanobind/nanobind.h>

#include "finegrad/trace/routine.h"

namespace finegrad::python {

class HostRoutine : public Routine {
 public:
  bool needs_host() const override { return true; }

  // As an `Operation` or a `Gradient` of `finegrad._call.fallback`, for this many tensors.
  virtual nanobind::object operation(size_t inputs, size_t outputs) const = 0;
};

}  // namespace finegrad::python
