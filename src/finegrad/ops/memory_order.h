// The order of a result's dimensions in memory, where PyTorch's is not the plain one. It decides
// whether `view` succeeds, and which element gets which random number.
#pragma once

#include <string_view>

#include "finegrad/tape/tensor.h"

namespace finegrad {

// A copy of `x` that fills a new storage, under a dense `layout` of its shape.
Tensor copy_as(const Tensor& x, const Layout& layout, DType dtype);
// A new result with two dimensions swapped. Unlike a view, it is the root's own tensor.
Tensor relabel_transposed(const Tensor& result, int64_t a, int64_t b);

// Whether the dimensions lie as in a contiguous tensor, with or without gaps.
bool is_row_major(const Tensor& x);
// For an op whose result in PyTorch follows any other order by rules of its own.
void expect_row_major(std::string_view op, const Tensor& x);

// The values of a new, contiguous `result`: in the order of `model`, which has its shape.
Tensor in_order_of(const Tensor& model, const Tensor& result);
// The values of new matrices, with their columns contiguous.
Tensor column_major(const Tensor& matrices);

}  // namespace finegrad
