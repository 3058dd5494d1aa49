// The rows of products and of linear algebra.
#include "finegrad/ops/compose.h"
#include "finegrad/ops/linalg.h"
#include "finegrad/ops/memory_order.h"
#include "finegrad/ops/products.h"
#include "finegrad/ops/rearrange.h"
#include "finegrad/ops/record.h"
#include "native/ops/table.h"

namespace finegrad::python {
namespace {

template <auto kProduct>
void def_added(std::string_view name, const std::string& factors) {
  def(
      name, "input, " + factors + ", *, beta=1, alpha=1",
      [](In x, In a, In b, Scalar beta, Scalar alpha) {
        return add_product(x, kProduct(a, b), beta, alpha);
      },
      Trait::HasInPlace);
}

// Without a `dim`, PyTorch takes the first of size 3, and warns if that is not the last.
Tensor legacy_cross(In a, In b, std::optional<int64_t> dim) {
  if (!dim && std::ranges::count(a.shape(), 3) != 1) return {};
  return cross(a, b, dim.value_or(std::ranges::find(a.shape(), 3) - a.shape().begin()));
}

Tensor solve_triangular(In a, In b, bool upper) {
  // `solve` would take such a right side for vectors.
  if (b.rank() < std::max(a.rank(), 2)) return {};
  return solve(upper ? triu(a) : tril(a), b);
}

// The rows of the transpose's inverse are its columns, so this needs no copy.
Tensor inverse_by_columns(In a) {
  if (a.rank() < 2) return {};
  return relabel_transposed(inverse(transpose(a, -2, -1)), -2, -1);
}

Tensor cholesky_factor(In a, bool upper) {
  return column_major(upper ? transpose(cholesky(transpose(a, -2, -1)), -2, -1) : cholesky(a));
}

}  // namespace

void def_linalg() {
  def("matmul .__matmul__ linalg.matmul", "input, other", matmul);
  def(".__rmatmul__", "self, other", [](In b, In a) { return matmul(a, b); });
  def("dot", "input, tensor", dot);
  def("mv", "input, vec", mv);
  def("mm", "input, mat2", mm);
  def("bmm", "input, mat2", bmm);
  def("outer ger", "input, vec2", outer);
  def_added<mm>("addmm", "mat1, mat2");
  def_added<mv>("addmv", "mat, vec");
  def_added<outer>("addr", "vec1, vec2");
  def_added<bmm>("baddbmm", "batch1, batch2");
  def("torch.einsum", "equation, *operands", einsum);
  def("cross", "input, other, dim=None", legacy_cross);
  def("linalg.cross", "input, other, *, dim=-1", cross);
  def("trace", "input", trace);
  def("inner", "input, other", inner);
  def("kron", "input, other", kron);
  def("matrix_power linalg.matrix_power", "input, n", matrix_power);
  def("F.bilinear", "input1, input2, weight, bias=None",
      [](In a, In b, In weight, const OptionalTensor& bias) {
        return bilinear(a, b, weight, bias);
      });

  def("linalg.solve", "A, B, *, ~left=True", solve);
  def("linalg.solve_triangular", "input, B, *, upper, ~left=True, ~unitriangular=False",
      solve_triangular);
  def("inverse", "input", inverse_by_columns);
  def("linalg.inv", "A", inverse_by_columns);
  def("det", "input", det);
  def("linalg.det", "A", det);
  def("logdet", "input", logdet);
  def("slogdet", "input", slogdet, Trait::NamedTuple);
  def("linalg.slogdet", "A", slogdet, Trait::NamedTuple);
  def("linalg.cholesky", "input, *, upper=False", cholesky_factor);
  def(
      "linalg.cholesky_ex", "input, *, upper=False, ~check_errors=False",
      [](In a, bool upper) {
        const Tensor factor = cholesky_factor(a, upper);
        return std::pair(factor,
                         zeros(std::span(a.shape().begin(), a.shape().end() - 2), DType::Int32));
      },
      Trait::NamedTuple);
}

}  // namespace finegrad::python
