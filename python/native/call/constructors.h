// `Variable(x)`, `Tensor(x)`, and `FloatTensor([...])` with its kin, which no `__torch_function__`
// sees.
#pragma once

#include "native/call/swaps.h"

namespace finegrad::python {

void add_constructor_swaps(std::vector<PointerSwap>& swaps);

}  // namespace finegrad::python
