// The products that are special cases or combinations of `matmul`. They are PyTorch's of the same
// names, and as strict about ranks and dtypes.
#pragma once

#include <span>
#include <string_view>

#include "finegrad/tape/tensor.h"

namespace finegrad {

Tensor dot(const Tensor& a, const Tensor& b);
Tensor mv(const Tensor& matrix, const Tensor& vector);
Tensor mm(const Tensor& a, const Tensor& b);
Tensor bmm(const Tensor& a, const Tensor& b);
Tensor outer(const Tensor& a, const Tensor& b);
Tensor cross(const Tensor& a, const Tensor& b, int64_t dim = -1);
Tensor trace(const Tensor& matrix);
Tensor inner(const Tensor& a, const Tensor& b);
Tensor kron(const Tensor& a, const Tensor& b);
// `power` is at least 1.
Tensor matrix_power(const Tensor& matrix, int64_t power);
// `bias` may be undefined.
Tensor bilinear(const Tensor& a, const Tensor& b, const Tensor& weight, const Tensor& bias = {});

// beta * x + alpha * product, as addmm and its kin end. `beta` may not be zero.
Tensor add_product(const Tensor& x, const Tensor& product, Scalar beta, Scalar alpha);

// Of floating-point operands, which are contracted from left to right.
Tensor einsum(std::string_view equation, std::span<const Tensor> operands);

}  // namespace finegrad
