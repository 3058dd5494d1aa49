// Tensors from Python's nested lists.
#pragma once

#include "native/tensor/convert.h"

namespace finegrad::python {

// What torch.tensor makes of a number, or of nested lists of numbers and one-element tensors. The
// values of those tensors are not read, so a plan takes them afresh. Undefined for other data.
Tensor tensor_from_data(PyObject* data, std::optional<DType> dtype);

}  // namespace finegrad::python
