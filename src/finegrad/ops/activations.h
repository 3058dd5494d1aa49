// The activations of torch.nn.functional that are not rows of the op table, or that have
// parameters which those rows lack. All need floating-point input.
#pragma once

#include "finegrad/tape/tensor.h"

namespace finegrad {

Tensor softplus(const Tensor& x, double beta, double threshold);
Tensor gelu_tanh(const Tensor& x);
Tensor selu(const Tensor& x);
Tensor celu(const Tensor& x, double alpha = 1);
Tensor mish(const Tensor& x);
Tensor softsign(const Tensor& x);
// Unlike `clamp`, it has no gradient at the bounds.
Tensor hardtanh(const Tensor& x, double low = -1, double high = 1);
Tensor hardsigmoid(const Tensor& x);
Tensor hardswish(const Tensor& x);
Tensor threshold(const Tensor& x, double limit, double value);
Tensor glu(const Tensor& x, int64_t dim = -1);
// One slope, or one for each channel of dimension 1.
Tensor prelu(const Tensor& x, const Tensor& slopes);

}  // namespace finegrad
