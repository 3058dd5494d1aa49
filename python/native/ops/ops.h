// The PyTorch functions, methods and properties that finegrad runs itself.
#pragma once

#include <span>

#include "native/tensor/running_call.h"

namespace finegrad::python {

struct NativeOp;

// The op for a callable that `__torch_function__` was given; null if finegrad lacks it.
const NativeOp* find_op(PyObject* function);

// A module-level function, such as torch.tanh or F.relu, that has a native op.
struct EntryPoint {
  PyObject* module;
  PyObject* name;
  const NativeOp* op;
};
std::span<const EntryPoint> entry_points();

// Creates the table of ops.
void bind_ops(nb::module_& module);

}  // namespace finegrad::python
