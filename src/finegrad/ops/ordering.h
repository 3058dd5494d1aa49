// Sorting along a dimension. NaN counts as the largest value.
#pragma once

#include <utility>

#include "finegrad/tape/tensor.h"

namespace finegrad {

// Stable.
Tensor argsort(const Tensor& x, int64_t dim = -1, bool descending = false);

// These give values and their positions.
std::pair<Tensor, Tensor> sort(const Tensor& x, int64_t dim = -1, bool descending = false);
// Throws if a tie decides the result, because PyTorch's choice there follows no rule.
std::pair<Tensor, Tensor> topk(const Tensor& x, int64_t k, int64_t dim = -1, bool largest = true);

}  // namespace finegrad
