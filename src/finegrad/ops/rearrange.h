// Ops that reshape, repeat, shift or mask elements, composed from views and copies. They are
// PyTorch's of the same names, and share memory with their operand when those do.
#pragma once

#include <span>

#include "finegrad/tape/tensor.h"

namespace finegrad {

Tensor flatten(const Tensor& x, int64_t first = 0, int64_t last = -1);
Tensor unflatten(const Tensor& x, int64_t dim, const Dims& sizes);
Tensor movedim(const Tensor& x, int64_t from, int64_t to);
// Drops those of `dims` that have size 1.
Tensor squeeze_dims(const Tensor& x, const Dims& dims);
// Windows of `size` elements, `step` apart, in a new last dimension.
Tensor unfold(const Tensor& x, int64_t dim, int64_t size, int64_t step);
std::vector<Tensor> chunk(const Tensor& x, int64_t count, int64_t dim = 0);
std::vector<Tensor> broadcast_tensors(std::span<const Tensor> tensors);
// Each of the vectors, stretched along the dimensions of the others.
std::vector<Tensor> meshgrid(std::span<const Tensor> vectors);

Tensor repeat(const Tensor& x, const Dims& counts);
Tensor repeat_interleave(const Tensor& x, int64_t count, std::optional<int64_t> dim = {});
// The differences of neighbours.
Tensor diff(const Tensor& x, int64_t dim = -1);
// Without dimensions, rolls the flattened tensor.
Tensor roll(const Tensor& x, const Dims& shifts, const Dims& dims = {});
// `widths` has a pair for each dimension, starting from the last. Negative ones crop.
Tensor pad(const Tensor& x, const Dims& widths, Scalar value = false);

// The matrices that have the last dimension of `x` as a diagonal.
Tensor diag_embed(const Tensor& x, int64_t offset = 0);
// That for a vector, and a copy of the diagonal for a matrix.
Tensor diag(const Tensor& x, int64_t offset = 0);
Tensor tril(const Tensor& x, int64_t offset = 0);
Tensor triu(const Tensor& x, int64_t offset = 0);

}  // namespace finegrad
