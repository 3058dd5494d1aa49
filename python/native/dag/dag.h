// What `finegrad.DagNet` is built on: a wiring as a Python object, and its evaluation.
#pragma once

#include <nanobind/nanobind.h>

#include "finegrad/dag/evaluate.h"

namespace finegrad::python {

namespace nb = nanobind;

// `_native.Wiring`. It never changes, so a plan that guards its identity guards all of it.
struct WiringObject {
  explicit WiringObject(dag::Graph graph, const dag::Wiring::Namer& name = {});

  dag::SharedWiring wiring;
  dag::SharedEvaluation evaluations[2];  // of the outputs, and of all units
};

extern PyTypeObject* wiring_type;

void bind_wiring(nb::module_& module);
void bind_dag_calls(nb::module_& module);

}  // namespace finegrad::python
