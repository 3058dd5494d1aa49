// The cumulative product. Its gradient divides by nothing, so zeros need no special case.
#pragma once

#include "finegrad/tape/tensor.h"

namespace finegrad {

// Bool and int32 are multiplied as int64.
Tensor cumprod(const Tensor& x, int64_t dim);

}  // namespace finegrad
