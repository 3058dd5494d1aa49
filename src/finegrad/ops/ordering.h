// Ops that pick elements by their order along a dimension. In a sort, NaN is the largest value.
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
// The extreme so far at each position: the latest of ties, and NaN from the first one on.
std::pair<Tensor, Tensor> cummax(const Tensor& x, int64_t dim);
std::pair<Tensor, Tensor> cummin(const Tensor& x, int64_t dim);

// For each of `values`, how many of the sorted vector `bounds` come before it; with `right`, equal
// ones do too.
Tensor searchsorted(const Tensor& bounds, const Tensor& values, bool right = false);

}  // namespace finegrad
