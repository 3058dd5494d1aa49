#include "finegrad/ops/pointwise.h"

#include <cmath>
#include <limits>

#include "finegrad/ops/compose.h"

namespace finegrad {
namespace {

Tensor add_term(std::string_view op, Op combine, const Tensor& x, const Tensor& a, const Tensor& b,
                Scalar factor) {
  expect_same_dtype(op, x, a);
  expect_same_dtype(op, x, b);
  expect(x.dtype() != DType::Bool, op, "numbers", "bool");
  return x + apply(combine, scaled(op, a, factor), b);
}

Tensor span_of(const Tensor& start, const Tensor& end) {
  expect_floating("lerp", start);
  expect_same_dtype("lerp", start, end);
  return end - start;
}

}  // namespace

Tensor scaled(std::string_view op, const Tensor& x, Scalar factor) {
  const bool is_one = factor.as<double>() == 1;
  if (is_one && factor.dtype() == DType::Int64) return x;
  expect(factor.dtype() != DType::Bool && category(factor.dtype()) <= category(x.dtype()), op,
         "a factor that the tensor's dtype holds", name_of(factor.dtype()), " for ",
         name_of(x.dtype()));
  return is_one ? x : x * checked(op, factor, x.dtype());
}

Tensor clamp(const Tensor& x, std::optional<Scalar> low, std::optional<Scalar> high) {
  expect(low || high, "clamp", "a bound", "none");
  const DType dtype =
      std::max(result_type(x, low.value_or(false)), result_type(x, high.value_or(false)));
  Tensor result = to(x, dtype);
  if (low) result = clamp_min(result, checked("clamp", *low, dtype));
  if (high) result = clamp_max(result, checked("clamp", *high, dtype));
  return result;
}

Tensor clamp_between(const Tensor& x, const Tensor& low, const Tensor& high) {
  expect(low.defined() || high.defined(), "clamp", "a bound", "none");
  if (!low.defined()) return clamp_max(x, high);
  if (!high.defined()) return clamp_min(x, low);
  expect_same_dtype("clamp", x, low);
  expect_same_dtype("clamp", x, high);
  // Where the bounds meet, PyTorch gives the lower one no gradient.
  const Tensor floor = low.requires_grad() ? where(low < high, low, detach(low)) : low;
  return clamp_max(clamp_min(x, floor), high);
}

// Starting from the nearer end makes weights of 0 and 1 exact.
Tensor lerp(const Tensor& start, const Tensor& end, double weight) {
  const Tensor span = span_of(start, end);
  return std::abs(weight) < 0.5 ? start + weight * span : end + (weight - 1) * span;
}

Tensor lerp(const Tensor& start, const Tensor& end, const Tensor& weight) {
  expect_same_dtype("lerp", start, weight);
  const Tensor near_start = abs(weight) < 0.5;
  return where(near_start, start, end) +
         where(near_start, weight, weight - 1) * span_of(start, end);
}

Tensor addcmul(const Tensor& x, const Tensor& a, const Tensor& b, Scalar factor) {
  return add_term("addcmul", Op::Mul, x, a, b, factor);
}

Tensor addcdiv(const Tensor& x, const Tensor& a, const Tensor& b, Scalar factor) {
  expect_floating("addcdiv", x);
  return add_term("addcdiv", Op::Div, x, a, b, factor);
}

Tensor masked_fill(const Tensor& x, const Tensor& mask, Scalar value) {
  return contiguous(where(mask, checked("masked_fill", value, x.dtype()), x));
}

Tensor masked_fill(const Tensor& x, const Tensor& mask, const Tensor& value) {
  expect_rank("masked_fill", value, 0);
  expect(value.dtype() <= x.dtype(), "masked_fill", "a value that the tensor's dtype holds",
         name_of(value.dtype()), " for ", name_of(x.dtype()));
  return contiguous(where(mask, to(value, x.dtype()), x));
}

Tensor isclose(const Tensor& x, const Tensor& y, double relative, double absolute) {
  expect_floating("isclose", x);
  expect_same_dtype("isclose", x, y);
  expect(relative >= 0 && absolute >= 0, "isclose", "no negative tolerance", relative, " and ",
         absolute);
  const NoGrad no_grad;
  const Tensor gap = abs(x - y);
  return (x == y) | (isfinite(gap) & (gap <= absolute + abs(relative * y)));
}

Tensor nan_to_num(const Tensor& x, double nan, std::optional<double> high,
                  std::optional<double> low) {
  if (!is_floating(x.dtype())) return clone(x);
  using Double = std::numeric_limits<double>;
  const double end =
      x.dtype() == DType::Float32 ? std::numeric_limits<float>::max() : Double::max();
  const Tensor capped = where(x == Double::infinity(), high.value_or(end), where(isnan(x), nan, x));
  return where(x == -Double::infinity(), low.value_or(-end), capped);
}

}  // namespace finegrad
