#include "finegrad/nn/gradcheck.h"

#include <cmath>

#include "finegrad/autograd/grad.h"
#include "finegrad/ops/compose.h"

namespace finegrad {
namespace {

using Checked = std::function<Tensor(const Tensors&)>;
using Matrix = std::vector<std::vector<double>>;

constexpr std::string_view kOp = "gradcheck";

Tensor unit(const Dims& shape, int64_t position) {
  Tensor result = zeros(shape, DType::Float64);
  view(result, {-1})[position] = 1;
  return result;
}

// Each call of `f` gets copies, so that tied inputs move apart and a write spoils nothing.
Tensors copies_of(const Tensors& inputs) {
  Tensors copies;
  for (const Tensor& x : inputs) {
    copies.push_back(x.defined() ? clone(detach(x)).set_requires_grad(x.requires_grad()) : x);
  }
  return copies;
}

// Indexed by output element, then input element.
Matrix by_backward(const Checked& f, const Tensors& inputs, size_t which) {
  const Tensors leaves = copies_of(inputs);
  const Tensor output = f(leaves);
  expect(output.dtype() == DType::Float64, kOp, "a float64 result", name_of(output.dtype()));
  Matrix rows(output.numel(), std::vector<double>(inputs[which].numel()));
  for (int64_t i = 0; output.requires_grad() && i < output.numel(); ++i) {
    const Tensor seed = unit(output.shape(), i);
    const Tensor row =
        grad({&output, 1}, {&leaves[which], 1}, {&seed, 1}, {.retain_graph = true})[0];
    if (row.defined()) rows[i] = row.values<double>();
  }
  return rows;
}

std::vector<double> by_differences(const Checked& f, const Tensors& inputs, size_t which,
                                   int64_t element, double eps) {
  const auto at = [&](double step) {
    Tensors moved = inputs;
    moved[which] = inputs[which] + step * unit(inputs[which].shape(), element);
    return detach(f(copies_of(moved)));
  };
  return ((at(eps) - at(-eps)) / (2 * eps)).values<double>();
}

void check_input(const Checked& f, const Tensors& inputs, size_t which,
                 const GradcheckOptions& options) {
  const Tensor& x = inputs[which];
  expect(x.dtype() == DType::Float64, kOp, "float64 inputs, as differences need the precision",
         name_of(x.dtype()), " for input ", which);
  const Matrix rows = by_backward(f, inputs, which);
  for (int64_t j = 0; j < x.numel(); ++j) {
    const std::vector<double> column = by_differences(f, inputs, which, j, options.eps);
    expect(column.size() == rows.size(), kOp, "results of one size", column.size(), " and ",
           rows.size(), " elements");
    for (size_t i = 0; i < column.size(); ++i) {
      const double allowed = options.atol + options.rtol * std::abs(column[i]);
      if (std::isfinite(allowed) && std::abs(rows[i][j] - column[i]) <= allowed) continue;
      fail(kOp, ": the derivative of element ", i, " of the result by element ", j, " of input ",
           which, " is ", column[i], " by finite differences, but backward gave ", rows[i][j]);
    }
  }
}

}  // namespace

void gradcheck(const Checked& f, const Tensors& inputs, const GradcheckOptions& options) {
  const auto is_checked = [](const Tensor& x) { return x.defined() && x.requires_grad(); };
  expect(std::ranges::any_of(inputs, is_checked), kOp, "an input that requires a gradient", "none");
  const GradMode recorded(true);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (is_checked(inputs[i])) check_input(f, inputs, i, options);
  }
}

}  // namespace finegrad
