// Reductions composed from the primitive ones. No dimensions given means all of them.
#pragma once

#include <utility>

#include "finegrad/tape/tensor.h"

namespace finegrad {

// The divisor is the count less `correction`, and must be positive.
Tensor variance(const Tensor& x, const Dims& dims = {}, double correction = 1,
                bool keepdim = false);
Tensor standard_deviation(const Tensor& x, const Dims& dims = {}, double correction = 1,
                          bool keepdim = false);

Tensor sum_of_squares(const Tensor& x, const Dims& dims = {}, bool keepdim = false);

// `order` is at least 1, or is minus infinity. The gradient at zero is zero.
Tensor vector_norm(const Tensor& x, double order = 2, const Dims& dims = {}, bool keepdim = false);

// Between each row of `a` and each row of `b`.
Tensor cdist(const Tensor& a, const Tensor& b, double order = 2);

Tensor logsumexp(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
Tensor softmax(const Tensor& x, int64_t dim);
Tensor log_softmax(const Tensor& x, int64_t dim);

// Values and their positions. The gradient goes to that one position.
std::pair<Tensor, Tensor> max_along(const Tensor& x, int64_t dim, bool keepdim = false);
std::pair<Tensor, Tensor> min_along(const Tensor& x, int64_t dim, bool keepdim = false);

}  // namespace finegrad
