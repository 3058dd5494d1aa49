// Plans as modules of PyTorch's own ops.
#pragma once

#include <nanobind/nanobind.h>

#include "finegrad/plan/program.h"

namespace finegrad::python {

// A GraphModule that does what `exec::run` does, for a program compiled under `Passes::portable`.
// It takes any tensor on the device, and then the inputs of `exporting::export_program`. Throws an
// Error that says why, if there can be none.
nanobind::object exported_module(const plan::Program& program);

void bind_export(nanobind::module_& module);

}  // namespace finegrad::python
