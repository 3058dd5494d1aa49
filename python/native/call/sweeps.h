// Backward passes that a body starts. Each gives null for a case that is PyTorch's to settle.
#pragma once

#include "native/tensor/python_api.h"

namespace finegrad::python {

nb::object tensor_backward(nb::handle function, const Arguments& arguments);
nb::object autograd_backward(nb::handle function, const Arguments& arguments);
nb::object autograd_grad(nb::handle function, const Arguments& arguments);

}  // namespace finegrad::python
