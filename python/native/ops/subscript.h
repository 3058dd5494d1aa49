// Python's subscripts as the core's. Each declines a form that it leaves to PyTorch.
#pragma once

#include "native/tensor/convert.h"

namespace finegrad::python {

// Undefined if it declines.
Tensor get_item(const Tensor& x, PyObject* key);

// False, with nothing changed, if it declines.
bool set_item(const Tensor& x, PyObject* key, const Operand& values);

}  // namespace finegrad::python
