// Binds the recording behind `finegrad.export`.
#pragma once

#include <nanobind/nanobind.h>

namespace finegrad::python {

void bind_export(nanobind::module_& module);

}  // namespace finegrad::python
