// PyTorch's state around a call: what finegrad cannot run under, and what it follows.
#pragma once

#include <nanobind/nanobind.h>

#include "native/replay/reason.h"

namespace finegrad::python {

namespace nb = nanobind;

// Finds the functions of PyTorch that report that state.
void load_ambient();

// Why the plain function must run: a mode of PyTorch that finegrad does not follow, or an argument
// on another device. Null if finegrad can run the call.
Reason obstacle(nb::handle args, nb::handle kwargs);

// Whether an obstacle deserves a warning: the user did not ask for it by entering a mode.
bool is_surprising(const Reason& obstacle);

// The modes that finegrad does follow.
struct Ambient {
  bool grad_enabled;
  const PyObject* default_dtype;

  static Ambient now();
  bool operator==(const Ambient&) const = default;
};

}  // namespace finegrad::python
