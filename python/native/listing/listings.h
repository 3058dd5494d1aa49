// Plans as PyTorch's own ops, for export and for devices.
#pragma once

#include <nanobind/nanobind.h>

#include "finegrad/export/listing.h"
#include "finegrad/plan/program.h"

namespace finegrad::python {

// As the Python objects of `finegrad._export.listing`.
nanobind::object to_python(const exporting::Listing& listing);

// A GraphModule that does what `exec::run` does, for a program compiled under `Passes::portable`.
// It takes any tensor on the device, and then the inputs of `exporting::export_program`. Throws an
// Error that says why, if there can be none.
nanobind::object exported_module(const plan::Program& program);

}  // namespace finegrad::python
