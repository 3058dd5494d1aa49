// Tensors and comparisons that the tests of several folders share.
#pragma once

#include <gmock/gmock.h>

#include <random>

#include "finegrad/finegrad.h"

namespace finegrad {

// Float64 values from 0.5 to 1.5.
inline Tensor sample(const Dims& shape, unsigned seed) {
  std::mt19937 random(seed);
  std::uniform_real_distribution<double> uniform(0.5, 1.5);
  std::vector<double> values(Layout::contiguous(shape)->numel);
  for (double& value : values) value = uniform(random);
  return tensor<double>(values, shape);
}

inline Tensor sample_leaf(const Dims& shape, unsigned seed) {
  return sample(shape, seed).set_requires_grad();
}

inline Tensor sample_indices(const Dims& shape, int64_t low, int64_t high, unsigned seed) {
  return to(floor((sample(shape, seed) - 0.5) * (high - low)), DType::Int64) + low;
}

inline std::vector<double> numbers(const Tensor& x) { return x.values<double>(); }

inline void expect_close(const Tensor& got, const Tensor& expected, double tolerance = 1e-10) {
  ASSERT_EQ(got.defined(), expected.defined());
  if (!got.defined()) return;
  ASSERT_TRUE(got.shape() == expected.shape()) << got.shape() << " for " << expected.shape();
  EXPECT_THAT(numbers(got), testing::Pointwise(testing::DoubleNear(tolerance), numbers(expected)));
}

inline void expect_error(const std::function<void()>& call, const std::string& cause) {
  EXPECT_THAT(call, testing::ThrowsMessage<Error>(testing::HasSubstr(cause)));
}

// Weighted, so that a misplaced element shows.
inline Tensors gradients(const Tensor& output, const Tensors& inputs, GradOptions options = {}) {
  const Tensor seed = to(sample(output.shape(), 99), output.dtype());
  return grad({&output, 1}, inputs, {&seed, 1}, options);
}

}  // namespace finegrad
