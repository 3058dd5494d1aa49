// Binds what `finegrad.split` is made of.
#pragma once

#include "native/tensor/python_api.h"

namespace finegrad::python {

void bind_split(nb::module_& module);

}  // namespace finegrad::python
