// Asks PyTorch for an autograd node, without making its graph unsafe to free.
#pragma once

#include "native/track/support.h"

namespace finegrad::python {

// None outside a backward.
nb::object running_node();
// A tensor's `grad_fn`.
nb::object maker_of(nb::handle tensor);

}  // namespace finegrad::python
