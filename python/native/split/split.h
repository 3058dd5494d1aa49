// Binds what `finegrad.split` is made of.
#pragma once

#include "native/call/python_api.h"

namespace finegrad::python {

void bind_split(nb::module_& module);

}  // namespace finegrad::python
