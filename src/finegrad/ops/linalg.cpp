// The gradients are written with differentiable ops, so they have gradients too.
#include "finegrad/ops/linalg.h"

#include <limits>

#include "finegrad/ops/compose.h"
#include "finegrad/ops/factor.h"
#include "finegrad/ops/function.h"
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
Tensors factor(Factoring kind, const Dims& shape, size_t outputs, const Tensors& inputs) {
  const OutputSpec spec{shape, inputs[0].dtype()};
  return run_routine(factoring_routine(kind), std::vector(outputs, spec), inputs);
}

Tensors solve_gradients(const FunctionContext& context);

// For operands with equal batch shapes.
template <Factoring kKind>
Tensor solve_matrices(const Tensor& a, const Tensor& b) {
  static const auto function = custom_function(
      "solve",
      [](const Tensors& inputs, Tensors& saved) {
        Tensors x = factor(kKind, inputs[1].shape(), 1, inputs);
        saved = {inputs[0], x[0]};
        return x;
      },
      solve_gradients);
  return function({a, b})[0];
}

// A backward pass must not refuse a matrix that the forward pass accepted.
Tensor solve_transposed(const Tensor& a, const Tensor& b) {
  return solve_matrices<Factoring::SolveAgain>(transposed(a), b);
}

Tensors solve_gradients(const FunctionContext& context) {
  const Tensor to_b = solve_transposed(context.saved[0], context.grads[0]);
  if (!context.needs_grad[0]) return {Tensor(), to_b};
  return {-matmul(to_b, transposed(context.saved[1])), to_b};
}

Tensor identity_like(const Tensor& a) {
  return expand(eye(a.size(-1), a.size(-1), a.dtype()), a.shape());
}

// The gradient of log|det a|, given that of the result.
Tensors log_determinant_gradient(const Tensor& a, const Tensor& grad) {
  if (!grad.defined()) return {Tensor()};
  return {unsqueeze(unsqueeze(grad, -1), -1) * solve_transposed(a, identity_like(a))};
}

Tensors cholesky_gradient(const FunctionContext& context) {
  const Tensor& lower = context.saved[0];
  const Tensor half = 0.5 * tril(matmul(transposed(lower), context.grads[0]));
  const Tensor symmetric = half + transposed(tril(half, -1));
  return {solve_transposed(lower, transposed(solve_transposed(lower, symmetric)))};
}

}  // namespace

Tensor solve(const Tensor& a, const Tensor& b) {
  expect_small_square("solve", a);
  expect_same_dtype("solve", a, b);
  const bool vectors = b.rank() == 1 || b.shape() == select(a, -1, 0).shape();
  const Tensor columns = vectors ? unsqueeze(b, -1) : b;
  expect(columns.rank() >= 2 && columns.size(-2) == a.size(-1) && b.numel() > 0, "solve",
         "a right side with as many rows as the matrix", a.shape(), " and ", b.shape());
  const Dims batch = broadcast_shapes("solve", batch_shape(a), batch_shape(columns));
  const auto stacked = [&](const Tensor& matrices) {
    Dims shape = batch;
    shape.push_back(matrices.size(-2));
    shape.push_back(matrices.size(-1));
    return expand(matrices, shape);
  };
  const Tensor x = solve_matrices<Factoring::Solve>(stacked(a), stacked(columns));
  return vectors ? squeeze(x, -1) : x;
}

Tensor inverse(const Tensor& a) {
  expect_small_square("inverse", a);
  return solve_matrices<Factoring::Solve>(a, identity_like(a));
}

Tensor det(const Tensor& a) {
  static const auto function = custom_function(
      "det",
      [](const Tensors& inputs, Tensors& saved) {
        Tensors value = factor(Factoring::Determinant, batch_shape(inputs[0]), 1, inputs);
        saved = {inputs[0], value[0]};
        return value;
      },
      [](const FunctionContext& context) {
        return log_determinant_gradient(context.saved[0], context.grads[0] * context.saved[1]);
      });
  expect_small_square("det", a);
  return function({a})[0];
}

std::pair<Tensor, Tensor> slogdet(const Tensor& a) {
  static const auto function = custom_function(
      "slogdet",
      [](const Tensors& inputs, Tensors& saved) {
        saved = inputs;
        return factor(Factoring::SignAndLog, batch_shape(inputs[0]), 2, inputs);
      },
      [](const FunctionContext& context) {
        return log_determinant_gradient(context.saved[0], context.grads[1]);
      });
  expect_small_square("slogdet", a);
  const Tensors results = function({a});
  return {results[0], results[1]};
}

Tensor logdet(const Tensor& a) {
  const auto [signs, logs] = slogdet(a);
  return where(signs < 0, std::numeric_limits<double>::quiet_NaN(), logs);
}

Tensor cholesky(const Tensor& a) {
  static const auto function = custom_function(
      "cholesky",
      [](const Tensors& inputs, Tensors& saved) {
        saved = factor(Factoring::Cholesky, inputs[0].shape(), 1, inputs);
        return saved;
      },
      cholesky_gradient);
  expect_small_square("cholesky", a);
  return function({a})[0];
}

}  // namespace finegrad
