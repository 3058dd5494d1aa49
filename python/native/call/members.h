// Autograd as a body uses it: leaves, gradients, hooks and backward passes.
#pragma once

#include "native/tensor/python_api.h"

namespace finegrad::python {

void load_members();

// The result of `function`, if it is one of those that concern autograd. Otherwise null.
nb::object run_member(PyObject* function, const Arguments& arguments);

// Whether it is a leaf that the body made, and not a view of one.
bool is_inner_leaf(const Tensor& value);

}  // namespace finegrad::python
