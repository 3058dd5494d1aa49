// The Python face of the decision to replay.
#pragma once

#include <nanobind/nanobind.h>

namespace finegrad::python {

namespace nb = nanobind;

// Adds the class `Runner`.
void bind_replay(nb::module_& module);

}  // namespace finegrad::python
