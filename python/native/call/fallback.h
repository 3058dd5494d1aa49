// Running in PyTorch what finegrad lacks. `fall_back` itself is declared in running_call.h.
#pragma once

#include "native/tensor/python_api.h"

namespace finegrad::python {

void load_fallback();

// Calls `function` on torch tensors that have the native ones' history. Unlike `fall_back` it works
// for any function and any tensor, but it ends every native object and prevents replay.
nb::object run_in_pytorch(nb::handle function, const Arguments& arguments, std::string_view reason);

// Calls `function` on the torch tensors that its arguments already stand for.
nb::object call_unwrapped(nb::handle function, const Arguments& arguments);

// A gradient that Python code returned, as a tensor that finegrad can hold.
Tensor gradient_of(PyObject* object);

// Whether a plan may keep `value` for later calls.
bool is_constant(nb::handle value);

inline bool has_native(const Arguments& arguments) {
  return std::ranges::any_of(all_of(arguments), is_native);
}

}  // namespace finegrad::python
