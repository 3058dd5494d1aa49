// `torch.autograd.Function` on native tensors.
#pragma once

#include "native/tensor/python_api.h"

namespace finegrad::python {

void load_custom_functions();

// `Function.apply`, whose first argument is the class.
nb::object apply_function(nb::handle original, const Arguments& arguments);

// What `Function.apply` calls once it has bound the defaults of `forward`.
nb::object apply_bound_function(nb::handle original, const Arguments& arguments);

}  // namespace finegrad::python
