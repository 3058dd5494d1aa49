// Ops in a call that has a device. They run on the host like any other, and this keeps track of
// where PyTorch would have put each result.
#pragma once

#include "native/ops/ops.h"

namespace finegrad::python {

// The running calls that have a device, and those of them that also have tensors on the CPU, whose
// ops must all pass through `run_placed`. The GIL guards both.
inline constinit int placed_calls = 0;
inline constinit int mixed_calls = 0;

using RunOp = PyObject* (*)(const NativeOp* op, PyObject* function, const Arguments& arguments);

// `run`, with its result in the right place.
nb::object run_placed(RunOp run, const NativeOp* op, PyObject* function,
                      const Arguments& arguments);

// The second half of that, for an op whose operand has just given its call a device.
nb::object place_result(nb::object result, const NativeOp* op, PyObject* function,
                        const Arguments& arguments);

// Gives a call without a device the one that an op names, if it names one that will do.
bool adopt_named_device(const NativeOp* op, PyObject* function, const Arguments& arguments);

// The device on which PyTorch would run the op that is falling back; None for the CPU.
nb::handle device_of_running_op();

}  // namespace finegrad::python
