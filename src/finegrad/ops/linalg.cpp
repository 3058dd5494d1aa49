// The gradients are written with differentiable ops, so they have gradients too.
#include "finegrad/ops/linalg.h"

#include <limits>

#include "finegrad/ops/backward.h"
#include "finegrad/ops/compose.h"
#include "finegrad/ops/factor.h"
#include "finegrad/ops/memory_order.h"
#include "finegrad/ops/rearrange.h"

namespace finegrad {
namespace {

void expect_small_square(std::string_view op, const Tensor& a) {
  expect_floating(op, a);
  expect(a.rank() >= 2 && a.size(-1) == a.size(-2), op, "square matrices", "shape ", a.shape());
  if (a.numel() == 0 || a.size(-1) > kMaxFactoredRows) {
    fail(op, ": expected from 1 to ", kMaxFactoredRows, " rows, got shape ", a.shape());
  }
}

Tensor transposed(const Tensor& a) { return transpose(a, -2, -1); }

Dims batch_shape(const Tensor& a) { return std::span(a.shape().begin(), a.shape().end() - 2); }

// Every output of these routines has one shape.
std::vector<Tensor> factor(Factoring kind, const Dims& shape,
                           std::initializer_list<Tensor> inputs) {
  const OutputSpec spec{shape, inputs.begin()->dtype()};
  const OutputSpec specs[] = {spec, spec};
  return run_routine(factoring_routine(kind), {specs, kind == Factoring::SignAndLog ? 2U : 1U},
                     inputs);
}

// What each rule below finds in its node.
enum Slot : uint8_t { kMatrix, kResult, kRightSide = kResult };

// Gives `result` its history, and returns it.
Tensor with_rule(Tensor result, const Rule& rule, const Tensor& a, const Tensor& b = {}) {
  if (!records(a, b.defined() ? b : a)) return result;
  Node& node = attach(result, rule, b.defined() ? 2 : 1, 2);
  node.edges()[kMatrix] = a.edge();
  if (b.defined()) node.edges()[kRightSide] = b.edge();
  save(node.saved()[kMatrix], a);
  save(node.saved()[kResult], result);
  return result;
}

void solve_backward(Backward& b);
constexpr Rule kSolve{"solve", solve_backward};

// For operands with equal batch shapes.
Tensor solve_matrices(Factoring kind, const Tensor& a, const Tensor& b) {
  return with_rule(factor(kind, b.shape(), {a, b})[0], kSolve, a, b);
}

// A backward pass must not refuse a matrix that the forward pass accepted.
Tensor solve_transposed(const Tensor& a, const Tensor& b) {
  return solve_matrices(Factoring::SolveAgain, transposed(a), b);
}

void solve_backward(Backward& b) {
  const Tensor to_b = solve_transposed(b.saved_operand(kMatrix, kMatrix), b.grad());
  if (b.wants(kRightSide)) b.add(kRightSide, to_b);
  if (b.wants(kMatrix)) b.add(kMatrix, -matmul(to_b, transposed(b.saved_result(kResult))));
}

void inverse_backward(Backward& b) {
  const Tensor turned = transposed(b.saved_result(kResult));
  b.add(kMatrix, -matmul(turned, matmul(b.grad(), turned)));
}
constexpr Rule kInverse{"inverse", inverse_backward};

Tensor identity_like(const Tensor& a) {
  return expand(eye(a.size(-1), a.size(-1), a.dtype()), a.shape());
}

// Adds the gradient of log|det a|, given that of the result.
void add_log_determinant(const Backward& b, const Tensor& grad) {
  const Tensor a = b.saved_operand(kMatrix, kMatrix);
  const Tensor each = grad.rank() == 0 ? grad : unsqueeze(unsqueeze(grad, -1), -1);
  b.add(kMatrix, each * solve_transposed(a, identity_like(a)));
}

constexpr Rule kSign{"slogdet", [](Backward& /*b*/) {}};
constexpr Rule kLogDeterminant{"logdet", [](Backward& b) { add_log_determinant(b, b.grad()); }};
constexpr Rule kDeterminant{
    "det", [](Backward& b) { add_log_determinant(b, b.grad() * b.saved_result(kResult)); }};

void cholesky_backward(Backward& b) {
  const Tensor lower = b.saved_result(kResult);
  const Tensor half = 0.5 * tril(matmul(transposed(lower), b.grad()));
  const Tensor symmetric = half + transposed(tril(half, -1));
  b.add(kMatrix, solve_transposed(lower, transposed(solve_transposed(lower, symmetric))));
}
constexpr Rule kCholesky{"cholesky", cholesky_backward};

}  // namespace

Tensor solve(const Tensor& a, const Tensor& b) {
  expect_small_square("solve", a);
  expect_same_dtype("solve", a, b);
  const bool vectors = b.rank() == 1 || b.shape() == a.layout().without(a.rank() - 1)->sizes;
  const Tensor columns = vectors ? unsqueeze(b, -1) : b;
  expect(columns.rank() >= 2 && columns.size(-2) == a.size(-1) && b.numel() > 0, "solve",
         "a right side with as many rows as the matrix", a.shape(), " and ", b.shape());
  const Dims batch = broadcast_shapes("solve", batch_shape(a), batch_shape(columns));
  const auto stacked = [&](const Tensor& matrices) {
    Dims shape = batch;
    shape.push_back(matrices.size(-2));
    shape.push_back(matrices.size(-1));
    return shape == matrices.shape() ? matrices : expand(matrices, shape);
  };
  const Tensor x = solve_matrices(Factoring::Solve, stacked(a), stacked(columns));
  const Tensor solution = vectors ? squeeze(x, -1) : x;
  return solution.rank() > 1 ? column_major(solution) : solution;
}

Tensor inverse(const Tensor& a) {
  expect_small_square("inverse", a);
  return with_rule(factor(Factoring::Solve, a.shape(), {a, identity_like(a)})[0], kInverse, a);
}

Tensor det(const Tensor& a) {
  expect_small_square("det", a);
  return with_rule(factor(Factoring::Determinant, batch_shape(a), {a})[0], kDeterminant, a);
}

std::pair<Tensor, Tensor> slogdet(const Tensor& a) {
  expect_small_square("slogdet", a);
  const std::vector<Tensor> results = factor(Factoring::SignAndLog, batch_shape(a), {a});
  return {with_rule(results[0], kSign, a), with_rule(results[1], kLogDeterminant, a)};
}

Tensor logdet(const Tensor& a) {
  const auto [signs, logs] = slogdet(a);
  return where(signs < 0, std::numeric_limits<double>::quiet_NaN(), logs);
}

Tensor cholesky(const Tensor& a) {
  expect_small_square("cholesky", a);
  return with_rule(factor(Factoring::Cholesky, a.shape(), {a})[0], kCholesky, a);
}

}  // namespace finegrad
