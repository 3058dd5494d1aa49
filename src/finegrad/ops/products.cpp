#include "finegrad/ops/products.h"

#include "finegrad/ops/compose.h"
#include "finegrad/ops/pointwise.h"
#include "finegrad/ops/rearrange.h"

namespace finegrad {
namespace {

Tensor ranked_product(std::string_view op, const Tensor& a, int a_rank, const Tensor& b,
                      int b_rank) {
  expect_rank(op, a, a_rank);
  expect_rank(op, b, b_rank);
  return matmul(a, b);
}

}  // namespace

Tensor dot(const Tensor& a, const Tensor& b) { return ranked_product("dot", a, 1, b, 1); }

Tensor mv(const Tensor& matrix, const Tensor& vector) {
  return ranked_product("mv", matrix, 2, vector, 1);
}

Tensor mm(const Tensor& a, const Tensor& b) { return ranked_product("mm", a, 2, b, 2); }

Tensor bmm(const Tensor& a, const Tensor& b) {
  expect(a.rank() == 0 || b.rank() == 0 || a.size(0) == b.size(0), "bmm", "equal batch sizes",
         a.shape(), " and ", b.shape());
  return ranked_product("bmm", a, 3, b, 3);
}

Tensor outer(const Tensor& a, const Tensor& b) {
  expect_rank("outer", a, 1);
  expect_rank("outer", b, 1);
  return unsqueeze(a, 1) * b;
}

Tensor cross(const Tensor& a, const Tensor& b, int64_t dim) {
  expect_same_dtype("cross", a, b);
  expect(a.rank() == b.rank() && extent("cross", a, dim) == 3 && extent("cross", b, dim) == 3,
         "cross", "equal ranks and a dimension of size 3", a.shape(), " and ", b.shape());
  const std::vector<Tensor> u = unbind(a, dim);
  const std::vector<Tensor> v = unbind(b, dim);
  const Tensor parts[] = {u[1] * v[2] - u[2] * v[1], u[2] * v[0] - u[0] * v[2],
                          u[0] * v[1] - u[1] * v[0]};
  return stack(parts, dim);
}

Tensor trace(const Tensor& matrix) {
  expect_rank("trace", matrix, 2);
  expect(matrix.dtype() != DType::Bool, "trace", "numbers", "bool");
  return sum(diagonal(matrix));
}

Tensor inner(const Tensor& a, const Tensor& b) {
  expect(b.rank() == 1 || b.rank() == 2, "inner", "a vector or a matrix", "shape ", b.shape());
  return linear(a, b);
}

Tensor kron(const Tensor& a, const Tensor& b) {
  expect(a.rank() == b.rank() && a.rank() > 0, "kron", "equal ranks", a.shape(), " and ",
         b.shape());
  Tensor coarse = a;
  Tensor fine = b;
  Dims shape = a.shape();
  for (int dim = a.rank() - 1; dim >= 0; --dim) {
    coarse = unsqueeze(coarse, dim + 1);
    fine = unsqueeze(fine, dim);
    shape[dim] *= b.shape()[dim];
  }
  return reshape(coarse * fine, shape);
}

Tensor matrix_power(const Tensor& matrix, int64_t power) {
  expect(matrix.rank() >= 2 && matrix.size(-1) == matrix.size(-2) && power >= 1, "matrix_power",
         "square matrices and a positive power", matrix.shape(), " and ", power);
  if (power == 1) return contiguous_copy(matrix);
  const Tensor half = power < 4 ? matrix : matrix_power(matrix, power / 2);
  return power % 2 == 0 ? matmul(half, half) : matmul(matmul(half, half), matrix);
}

Tensor bilinear(const Tensor& a, const Tensor& b, const Tensor& weight, const Tensor& bias) {
  constexpr std::string_view kOp = "bilinear";
  expect_rank(kOp, weight, 3);
  expect_same_dtype(kOp, a, b);
  expect_same_dtype(kOp, a, bias);
  expect(a.rank() == b.rank() && a.rank() > 0 && a.shape().back() == weight.size(1) &&
             std::equal(a.shape().begin(), a.shape().end() - 1, b.shape().begin()) &&
             (!bias.defined() || bias.shape() == Dims{weight.size(0)}),
         kOp, "inputs of one batch shape that fit the weight and the bias", a.shape(), " and ",
         b.shape());
  const Tensor rows =
      unflatten(linear(b, flatten(weight, 0, 1)), -1, {weight.size(0), weight.size(1)});
  const Tensor result = a.rank() == 1 ? matmul(rows, a) : sum(rows * unsqueeze(a, -2), {-1});
  return bias.defined() ? result + bias : result;
}

Tensor add_product(const Tensor& x, const Tensor& product, Scalar beta, Scalar alpha) {
  constexpr std::string_view kOp = "add_product";
  expect_same_dtype(kOp, x, product);
  expect(broadcasts_to(x.shape(), product.shape()), kOp, "a term that broadcasts to the product",
         x.shape(), " and ", product.shape());
  // BLAS does not read a term whose factor is zero, so its NaNs do not spread.
  if (beta.as<double>() == 0 || alpha.as<double>() == 0) fail(kOp, ": expected non-zero factors");
  return contiguous(scaled(kOp, product, alpha) + scaled(kOp, x, beta));
}

}  // namespace finegrad
