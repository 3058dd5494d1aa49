// The PyTorch functions, methods and properties that finegrad runs itself.
#pragma once

#include <nanobind/nanobind.h>

#include <span>

namespace finegrad::python {

namespace nb = nanobind;

// Arguments as vectorcall passes them. A method's `self` is the first.
struct Arguments {
  PyObject* const* values;
  size_t count;        // of positional ones; the values of keywords follow
  PyObject* keywords;  // a tuple of names, or null
};

struct NativeOp;

// The op for a callable that `__torch_function__` was given; null if finegrad lacks it.
const NativeOp* find_op(PyObject* function);

// Runs `op` natively, or `function` in PyTorch if `op` is null or these arguments are beyond it.
// Returns a new reference, or null with a Python error set.
PyObject* dispatch(const NativeOp* op, PyObject* function, const Arguments& arguments) noexcept;

// A module-level function, such as torch.tanh or F.relu, that has a native op.
struct EntryPoint {
  PyObject* module;
  PyObject* name;
  const NativeOp* op;
};
std::span<const EntryPoint> entry_points();

// Creates the native tensor's type and the table of ops.
void bind_ops(nb::module_& module);

}  // namespace finegrad::python
