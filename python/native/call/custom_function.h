// `torch.autograd.Function` on native tensors.
#pragma once

#include "native/tensor/python_api.h"

namespace finegrad::python {

void load_custom_functions();

// `Function.apply`, whose first argument is the class.
nb::object apply_function(nb::handle original, const Arguments& arguments);

}  // namespace finegrad::python
