// Ops that join tensors: along a dimension that they have, or along a new one.
#pragma once

#include <span>

#include "finegrad/tape/tensor.h"

namespace finegrad {

Tensor cat(std::span<const Tensor> parts, int64_t dim = 0);
Tensor stack(std::span<const Tensor> parts, int64_t dim = 0);

}  // namespace finegrad
