// What a composite op is written with: the primitive ops, and checks of its arguments.
#pragma once

#include <string_view>

#include "finegrad/ops/create.h"
#include "finegrad/ops/elementwise.h"
#include "finegrad/ops/index.h"
#include "finegrad/ops/join.h"
#include "finegrad/ops/matmul.h"
#include "finegrad/ops/reduce.h"
#include "finegrad/ops/views.h"
#include "finegrad/ops/write.h"
#include "finegrad/tensor/error.h"

namespace finegrad {

// "op: expected ..., got ..."
template <class... Got>
void expect(bool holds, std::string_view op, std::string_view expected, const Got&... got) {
  if (!holds) [[unlikely]]
    fail(op, ": expected ", expected, ", got ", got...);
}

void expect_floating(std::string_view op, const Tensor& x);
void expect_rank(std::string_view op, const Tensor& x, int rank);
// These two pass if `y` is undefined.
void expect_same_dtype(std::string_view op, const Tensor& x, const Tensor& y);
void expect_same_shape(std::string_view op, const Tensor& x, const Tensor& y);

// Past this many elements, PyTorch's own kernel beats some ops that are composed of several passes.
inline constexpr int64_t kMostComposed = int64_t{1} << 16;
inline void expect_small(std::string_view op, int64_t elements) {
  expect(elements <= kMostComposed, op, "a small problem", elements, " elements");
}

// `value` as an element of `dtype`. Throws if it is out of that type's range.
Scalar checked(std::string_view op, Scalar value, DType dtype);

// The sum of two sizes. Throws if it overflows.
int64_t size_sum(std::string_view op, int64_t a, int64_t b);

// `x` if it is floating point, and otherwise its values in the default floating-point dtype.
Tensor as_floating(const Tensor& x);

// A contiguous tensor that shares nothing with `x`.
Tensor contiguous_copy(const Tensor& x);

// The size of `x` along a dimension that may be negative; 1 for a scalar.
int64_t extent(std::string_view op, const Tensor& x, int64_t dim);

// The elements in row-major order, for a routine.
template <Element T>
std::vector<T> read_elements(const Array& from) {
  std::vector<T> values;
  values.reserve(from.layout->numel);
  for_each_offset(from.layout->sizes, from.layout->strides, 0, [&](int64_t at) {
    values.push_back(Scalar::load(from.data + at * size_of(from.dtype), from.dtype).as<T>());
  });
  return values;
}

template <Element T>
void write_elements(const Array& to, const std::vector<T>& values) {
  auto next = values.begin();
  for_each_offset(to.layout->sizes, to.layout->strides, 0, [&](int64_t at) {
    Scalar(*next++).store(to.data + at * size_of(to.dtype), to.dtype);
  });
}

}  // namespace finegrad
