// Asks PyTorch which autograd node is running, without making its graph unsafe to free.
#pragma once

#include "native/track/support.h"

namespace finegrad::python {

// None outside a backward.
nb::object running_node();

}  // namespace finegrad::python
