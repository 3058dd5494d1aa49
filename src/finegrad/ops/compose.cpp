#include "finegrad/ops/compose.h"

#include <cmath>
#include <limits>

namespace finegrad {
namespace {

template <Element T>
bool holds(Scalar value) {
  using Limits = std::numeric_limits<T>;
  const auto real = value.as<double>();
  if constexpr (std::same_as<T, bool>) {
    return true;
  } else if constexpr (std::floating_point<T>) {
    return !std::isfinite(real) || std::abs(real) <= Limits::max();
  } else {
    if (!is_floating(value.dtype())) return std::in_range<T>(value.as<int64_t>());
    const auto lowest = static_cast<double>(Limits::lowest());
    return real >= lowest && std::ceil(real) < -lowest;
  }
}

}  // namespace

void expect_floating(std::string_view op, const Tensor& x) {
  expect(is_floating(x.dtype()), op, "a floating-point tensor", name_of(x.dtype()));
}

void expect_rank(std::string_view op, const Tensor& x, int rank) {
  if (x.rank() != rank) fail(op, ": expected a ", rank, "-d tensor, got shape ", x.shape());
}

void expect_same_dtype(std::string_view op, const Tensor& x, const Tensor& y) {
  if (!y.defined() || x.dtype() == y.dtype()) return;
  fail(op, ": expected one dtype, got ", name_of(x.dtype()), " and ", name_of(y.dtype()),
       "; convert one with .to()");
}

void expect_same_shape(std::string_view op, const Tensor& x, const Tensor& y) {
  if (y.defined()) expect(x.shape() == y.shape(), op, "one shape", x.shape(), " and ", y.shape());
}

Scalar checked(std::string_view op, Scalar value, DType dtype) {
  return with_type(dtype, [&]<class T>(T) {
    if (!holds<T>(value)) fail(op, ": ", value.as<double>(), " overflows ", name_of(dtype));
    return Scalar(value.as<T>());
  });
}

int64_t size_sum(std::string_view op, int64_t a, int64_t b) {
  int64_t sum = 0;
  expect(!__builtin_add_overflow(a, b, &sum), op, "a size that fits in 64 bits", a, " + ", b);
  return sum;
}

Tensor as_floating(const Tensor& x) {
  return is_floating(x.dtype()) ? x : to(x, modes.default_float);
}

Tensor contiguous_copy(const Tensor& x) {
  return x.layout()->contiguous ? clone(x) : contiguous(x);
}

int64_t extent(std::string_view op, const Tensor& x, int64_t dim) {
  const int at = wrap_dim(op, dim, x.rank());
  return x.rank() == 0 ? 1 : x.shape()[at];
}

}  // namespace finegrad
