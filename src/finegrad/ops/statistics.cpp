#include "finegrad/ops/statistics.h"

#include <cmath>
#include <numeric>

#include "finegrad/ops/compose.h"
#include "finegrad/ops/fused.h"
#include "finegrad/tensor/observer.h"
#include "finegrad/trace/tracing.h"

namespace finegrad {
namespace {

// Subtracting it keeps `exp` in range. It cancels, so no gradient need pass through it.
Tensor peak(const Tensor& x, const Dims& dims) {
  const NoGrad no_grad;
  return amax(x, dims, true);
}

Tensor centred(std::string_view op, const Tensor& x, int64_t dim) {
  expect_floating(op, x);
  return contiguous(x - peak(x, {dim}));
}

std::pair<Tensor, Tensor> pick(const Tensor& x, int64_t dim, const Tensor& at, bool keepdim) {
  if (x.rank() == 0) return {clone(x), at};
  if (keepdim) return {gather(x, dim, at), at};
  return {squeeze(gather(x, dim, at), dim), squeeze(at, dim)};
}

}  // namespace

Tensor variance(const Tensor& x, const Dims& dims, double correction, bool keepdim) {
  expect_floating("var", x);
  Tensor squares = fused_lines(LineOp::SquaredDeviations, x, dims, keepdim);
  if (!squares.defined()) squares = sum(square(x - mean(x, dims, true)), dims, keepdim);
  const int64_t count = x.numel() / std::max<int64_t>(squares.numel(), 1);
  const double freedom = static_cast<double>(count) - correction;
  expect(freedom > 0 && count > 0, "var", "more elements than the correction", count);
  return squares / freedom;
}

Tensor standard_deviation(const Tensor& x, const Dims& dims, double correction, bool keepdim) {
  return norm_root(variance(x, dims, correction, keepdim));
}

Tensor sum_of_squares(const Tensor& x, const Dims& dims, bool keepdim) {
  if (is_tracing() || !x.layout()->contiguous) return sum(square(x), dims, keepdim);
  if (dims.empty() && !keepdim && x.numel() > kMostComposed) {
    // Threads share lines, not the elements of one.
    return sum(sum_of_squares(view(x, {std::gcd(x.numel(), 64), -1}), {1}));
  }
  const Tensor fused = fused_lines(LineOp::Squares, x, dims, keepdim);
  return fused.defined() ? fused : sum(square(x), dims, keepdim);
}

Tensor vector_norm(const Tensor& x, double order, const Dims& dims, bool keepdim) {
  expect_floating("norm", x);
  if (order == 2) return norm_root(sum_of_squares(x, dims, keepdim));
  if (order == 1) return sum(abs(x), dims, keepdim);
  if (std::isinf(order)) return (order > 0 ? amax : amin)(abs(x), dims, keepdim);
  expect(order > 1, "norm", "an order of at least 1", order);
  const Tensor total = sum(pow(abs(x), order), dims, keepdim);
  const Tensor vanishes = total == 0;
  return where(vanishes, 0, pow(where(vanishes, 1, total), 1 / order));
}

Tensor cdist(const Tensor& a, const Tensor& b, double order) {
  expect_same_dtype("cdist", a, b);
  expect(a.rank() >= 2 && b.rank() >= 2 && a.size(-1) == b.size(-1) && a.numel() * b.numel() > 0,
         "cdist", "rows of one length", a.shape(), " and ", b.shape());
  expect(order == 1 || order == 2, "cdist", "an order of 1 or 2", order);
  expect_small("cdist", a.numel() / a.size(-1) * b.numel());
  return vector_norm(unsqueeze(a, -2) - unsqueeze(b, -3), order, {-1});
}

Tensor logsumexp(const Tensor& x, const Dims& dims, bool keepdim) {
  if (Tensor fused = fused_lines(LineOp::LogSumExp, x, dims, keepdim); fused.defined())
    return fused;
  const Tensor values = as_floating(x);
  if (x.numel() == 0) return log(sum(values, dims, keepdim));
  const Tensor top = peak(values, dims);
  const Tensor shift = where(isinf(top), 0, top);
  const Tensor total = sum(exp(values - shift), dims, keepdim);
  return log(total) + (keepdim ? shift : reshape(shift, total.shape()));
}

Tensor softmax(const Tensor& x, int64_t dim) {
  const Observed observed("softmax");
  if (Tensor fused = fused_lines(LineOp::Softmax, x, {dim}); fused.defined()) return fused;
  const Tensor weights = exp(centred("softmax", x, dim));
  return weights / sum(weights, {dim}, true);
}

Tensor log_softmax(const Tensor& x, int64_t dim) {
  const Observed observed("log_softmax");
  if (Tensor fused = fused_lines(LineOp::LogSoftmax, x, {dim}); fused.defined()) return fused;
  const Tensor scores = centred("log_softmax", x, dim);
  return scores - log(sum(exp(scores), {dim}, true));
}

std::pair<Tensor, Tensor> max_along(const Tensor& x, int64_t dim, bool keepdim) {
  return pick(x, dim, argmax(x, dim, true), keepdim);
}

std::pair<Tensor, Tensor> min_along(const Tensor& x, int64_t dim, bool keepdim) {
  return pick(x, dim, argmin(x, dim, true), keepdim);
}

}  // namespace finegrad
