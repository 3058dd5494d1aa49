// Matrix products.
#pragma once

#include "finegrad/tape/tensor.h"

namespace finegrad {

// PyTorch's matmul: vectors, matrices, and stacks of them that broadcast.
Tensor matmul(const Tensor& a, const Tensor& b);

// x times the transpose of the [out, in] `weight`, plus `bias` if it is defined.
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

}  // namespace finegrad
