#include "finegrad/ops/indexed.h"

#include "finegrad/ops/compose.h"
#include "finegrad/ops/pointwise.h"
#include "finegrad/ops/rearrange.h"

namespace finegrad {
namespace {

void expect_int64(std::string_view op, const Tensor& indices) {
  expect(indices.dtype() == DType::Int64, op, "int64 indices", name_of(indices.dtype()));
}

// The index for a scatter that puts slice i of `values` at `indices[i]`.
Tensor slice_indices(std::string_view op, const Tensor& x, int64_t dim, const Tensor& indices,
                     const Tensor& values) {
  const int at = wrap_dim(op, dim, x.rank());
  expect(is_integer(indices.dtype()) && indices.rank() <= 1 && x.rank() > 0, op,
         "a vector of integer indices", name_of(indices.dtype()), " of shape ", indices.shape());
  Dims shape = x.shape();
  Dims along = Dims::filled(x.rank(), 1);
  shape[at] = along[at] = indices.numel();
  if (values.shape() != shape)
    fail(op, ": expected values of shape ", shape, ", got ", values.shape());
  expect_same_dtype(op, x, values);
  return expand(reshape(to(indices, DType::Int64), along), shape);
}

}  // namespace

Tensor masked_select(const Tensor& x, const Tensor& mask) {
  expect(mask.dtype() == DType::Bool, "masked_select", "a bool mask", name_of(mask.dtype()));
  const Dims shape = broadcast_shapes("masked_select", x.shape(), mask.shape());
  const Index picks[] = {expand(mask, shape)};
  return index(expand(x, shape), picks);
}

Tensor take_flat(const Tensor& x, const Tensor& indices) {
  expect_int64("take", indices);
  const Index picks[] = {flatten(indices)};
  return reshape(index(flatten(x), picks), indices.shape());
}

Tensor take_along_dim(const Tensor& x, const Tensor& indices, std::optional<int64_t> dim) {
  expect_int64("take_along_dim", indices);
  if (!dim) return gather(flatten(x), 0, flatten(indices));
  expect(x.rank() == indices.rank() && x.rank() > 0, "take_along_dim", "equal ranks", x.shape(),
         " and ", indices.shape());
  const int at = wrap_dim("take_along_dim", *dim, x.rank());
  Dims others = x.shape();
  others[at] = indices.shape()[at];
  const Dims shape = broadcast_shapes("take_along_dim", others, indices.shape());
  others = shape;
  others[at] = x.shape()[at];
  return gather(expand(x, others), at, expand(indices, shape));
}

void index_add(const Tensor& x, int64_t dim, const Tensor& indices, const Tensor& values,
               Scalar alpha) {
  const Tensor positions = slice_indices("index_add", x, dim, indices, values);
  scatter(x, dim, positions, scaled("index_add", values, alpha), true);
}

void index_copy(const Tensor& x, int64_t dim, const Tensor& indices, const Tensor& values) {
  expect_int64("index_copy", indices);
  scatter(x, dim, slice_indices("index_copy", x, dim, indices, values), values);
}

void index_fill(const Tensor& x, int64_t dim, const Tensor& indices, Scalar value) {
  expect_int64("index_fill", indices);
  expect(indices.rank() <= 1, "index_fill", "a vector of indices", "shape ", indices.shape());
  std::vector<Index> picks(wrap_dim("index_fill", dim, x.rank()), Slice{});
  picks.emplace_back(flatten(indices));
  index_put(x, picks, constant(checked("index_fill", value, x.dtype()), x.dtype()));
}

void scatter_fill(const Tensor& x, int64_t dim, const Tensor& indices, Scalar value) {
  const Tensor element = constant(checked("scatter", value, x.dtype()), x.dtype());
  scatter(x, dim, indices, expand(element, indices.shape()));
}

}  // namespace finegrad
