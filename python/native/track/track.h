// Binds the tracker.
#pragma once

#include "native/call/bystanders.h"

namespace finegrad::python {

void bind_track(nb::module_& module);

}  // namespace finegrad::python
