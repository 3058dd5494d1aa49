// Calls and attributes of `nn.Module`s, without the Python that PyTorch spends on them.
#pragma once

#include "native/tensor/python_api.h"

namespace finegrad::python {

void load_module_calls();

// `Module.__call__`. It swaps the attribute lookup of the module's class for a quicker one.
nb::object call_module(nb::handle original, const Arguments& arguments);

// `Module.__setattr__`, which loops call to keep a state on a module.
nb::object set_module_attribute(nb::handle original, const Arguments& arguments);

void restore_module_lookups();

// The modules that this thread's body is in, innermost first. They have no frame of PyTorch's.
struct RunningModule {
  PyObject* module;
  const RunningModule* outer;
};
extern constinit thread_local const RunningModule* running_modules;

// The address of a module's `__dict__`, which stands for it and for `jit` of it.
inline const void* attributes_of(nb::handle module) {
  return own(PyObject_GenericGetDict(module.ptr(), nullptr)).ptr();
}

// Those of the last few modules in which a site was traced, by its low 32 bits. They may be dead.
std::span<const void* const> modules_at_site(uint32_t site);

}  // namespace finegrad::python
