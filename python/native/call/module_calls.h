// Calls and attributes of `nn.Module`s, without the Python that PyTorch spends on them.
#pragma once

#include "native/call/python_api.h"

namespace finegrad::python {

void load_module_calls();

// `Module.__call__`. It swaps the attribute lookup of the module's class for a quicker one.
nb::object call_module(nb::handle original, const Arguments& arguments);

// `Module.__setattr__`, which loops call to keep a state on a module.
nb::object set_module_attribute(nb::handle original, const Arguments& arguments);

void restore_module_lookups();

}  // namespace finegrad::python
