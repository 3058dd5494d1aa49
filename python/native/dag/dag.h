// What `finegrad.DagNet` is built on: a wiring as a Python object, and its evaluation.
#pragma once

#include <nanobind/nanobind.h>

namespace finegrad::python {

namespace nb = nanobind;

// `_native.Wiring` is a `dag::Network`. It never changes, so its identity guards all of it.
extern PyTypeObject* wiring_type;

void bind_wiring(nb::module_& module);
void bind_dag_calls(nb::module_& module);

}  // namespace finegrad::python
