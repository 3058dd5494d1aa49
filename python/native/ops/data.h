// Tensors from Python's nested lists and NumPy's arrays.
#pragma once

#include "native/tensor/convert.h"

namespace finegrad::python {

// What torch.tensor makes of a number, or of nested lists of numbers and one-element tensors. The
// values of those tensors are not read, so a plan takes them afresh. Undefined for other data.
Tensor tensor_from_data(PyObject* data, std::optional<DType> dtype);

// A copy of a contiguous NumPy array. Undefined for anything else, or a dtype that finegrad lacks.
Tensor tensor_from_array(PyObject* array);

}  // namespace finegrad::python
