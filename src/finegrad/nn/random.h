// Random tensors, from one generator for the whole process. A call of `jit` that draws any is never
// replayed, so draw outside it and pass the result in.
#pragma once

#include "finegrad/tape/tensor.h"

namespace finegrad {

// Until this is called, the seed is 0.
void manual_seed(uint32_t seed);

// Uniform on [0, 1), and standard normal.
Tensor rand(const Dims& shape, DType dtype = modes.default_float);
Tensor randn(const Dims& shape, DType dtype = modes.default_float);
// The int64 values 0 to count - 1, shuffled.
Tensor randperm(int64_t count);

}  // namespace finegrad
