// Reads and writes at positions that a tensor gives, composed from the primitive ones. They are
// PyTorch's of the same names; those that return nothing write in place.
#pragma once

#include "finegrad/tape/tensor.h"

namespace finegrad {

// A replay checks how many elements the mask picks.
Tensor masked_select(const Tensor& x, const Tensor& mask);
// PyTorch's `take`.
Tensor take_flat(const Tensor& x, const Tensor& indices);
Tensor take_along_dim(const Tensor& x, const Tensor& indices, std::optional<int64_t> dim = {});

void index_add(const Tensor& x, int64_t dim, const Tensor& indices, const Tensor& values,
               Scalar alpha = 1);
void index_copy(const Tensor& x, int64_t dim, const Tensor& indices, const Tensor& values);
void index_fill(const Tensor& x, int64_t dim, const Tensor& indices, Scalar value);
void scatter_fill(const Tensor& x, int64_t dim, const Tensor& indices, Scalar value);

}  // namespace finegrad
