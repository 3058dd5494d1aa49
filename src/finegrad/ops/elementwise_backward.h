// The tape's side of the op table's ops.
#pragma once

#include "finegrad/tape/tensor.h"

namespace finegrad {

// Puts result = op(x, y) on the tape, saving only what the wanted derivatives read. `y` is null for
// an op of one operand.
void record_elementwise(Op op, const Tensor& result, const Tensor& x, const Tensor* y);

}  // namespace finegrad
