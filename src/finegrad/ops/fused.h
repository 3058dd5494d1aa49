// Composite ops as one node, with one kernel each way. Each gives an undefined tensor for operands
// that its kernel does not take, and the caller then composes the op. That includes all but large
// operands while tracing, since the planner batches and fuses the parts of small ops itself.
#pragma once

#include "finegrad/kernels/lines.h"
#include "finegrad/tape/tensor.h"

namespace finegrad {

using kernels::LineOp;

// No dimensions given means all of them. `keepdim` matters only to an op that reduces.
Tensor fused_lines(LineOp op, const Tensor& x, const Dims& dims, bool keepdim = true);

// Layer normalisation over the last `depth` dimensions, or without `centred` RMS normalisation. The
// scale and the bias are undefined, or have the sizes of those dimensions and the dtype of `x`.
Tensor fused_norm(const Tensor& x, int depth, bool centred, const Tensor& scale, const Tensor& bias,
                  double eps);

}  // namespace finegrad
