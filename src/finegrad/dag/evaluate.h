// Networks as an op on tensors: one routine forward, and one node of the tape.
#pragma once

#include "finegrad/dag/routines.h"

namespace finegrad::dag {

// Differentiable to any order.
Tensor evaluate(const SharedEvaluation& evaluation, std::span<const Tensor> operands);

}  // namespace finegrad::dag
