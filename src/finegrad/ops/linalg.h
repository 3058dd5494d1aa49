// Linear algebra on small square matrices, or stacks of them. Each op throws for a matrix that is
// not finite, or is singular to within the rounding of its dtype.
#pragma once

#include <utility>

#include "finegrad/tape/tensor.h"

namespace finegrad {

// Past this many rows LAPACK's blocked routines are the better choice, and these ops throw.
inline constexpr int64_t kMaxFactoredRows = 64;

// x such that a @ x = b, for `b` either vectors in the shape of a's rows, or matrices.
Tensor solve(const Tensor& a, const Tensor& b);
Tensor inverse(const Tensor& a);
Tensor det(const Tensor& a);
// The determinant's sign, and the log of its magnitude.
std::pair<Tensor, Tensor> slogdet(const Tensor& a);
// NaN where the determinant is negative.
Tensor logdet(const Tensor& a);
// The lower factor. It reads the lower triangle of `a`, and gives a symmetric gradient.
Tensor cholesky(const Tensor& a);

}  // namespace finegrad
