// What the kernel tests share: a fixture for each SIMD target, and plain models of the kernels.
#pragma once

#include <gtest/gtest.h>
#include <omp.h>

#include <cmath>
#include <functional>
#include <random>
#include <string>
#include <valarray>

#include "finegrad/kernels/rows.h"

namespace finegrad::kernels {

class OnEachTarget : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override { use_simd_target(GetParam()); }
  void TearDown() override { use_simd_target(simd_targets().front()); }
};

#define FINEGRAD_TEST_ON_EACH_TARGET(Suite)                                \
  class Suite : public OnEachTarget {};                                    \
  INSTANTIATE_TEST_SUITE_P(Simd, Suite, testing::ValuesIn(simd_targets()), \
                           [](const auto& test) { return test.param; })

// Sets the thread count while it lives, so that work is divided alike on every machine.
class ThreadCount {
 public:
  explicit ThreadCount(int count) { omp_set_num_threads(count); }
  ThreadCount(const ThreadCount&) = delete;
  ~ThreadCount() { omp_set_num_threads(before_); }

 private:
  int before_ = omp_get_max_threads();
};

// Unlike a vector, this also holds bools as bytes.
template <class T>
using Values = std::valarray<T>;

inline int64_t random_between(int64_t low, int64_t high) {
  static std::mt19937_64 generator(1);
  return std::uniform_int_distribution<int64_t>(low, high)(generator);
}

inline double random_real(double low, double high) {
  return low + (high - low) * std::ldexp(random_between(0, int64_t{1} << 53), -53);
}

// Whole numbers so small that their sums are exact in any order.
template <class T>
Values<T> small_numbers(int64_t count) {
  Values<T> values(count);
  auto state = static_cast<uint64_t>(random_between(1, 1 << 30));
  for (T& value : values) {
    state = state * 6364136223846793005U + 1;
    const auto pick = static_cast<int>(state >> 61);
    value = static_cast<T>(std::is_same_v<T, bool> ? pick % 2 : pick - 3);
  }
  return values;
}

template <class F>
void for_each_type(const F& f) {
  for (int dtype = 0; dtype < kDTypeCount; ++dtype) with_type(static_cast<DType>(dtype), f);
}

inline constexpr Write kWrites[] = {Write::Store,   Write::Add, Write::Sum,
                                    Write::Product, Write::Max, Write::Min};

// Numbers whose result under `write` is exact in any order.
template <class T>
Values<T> numbers_for(Write write, int64_t count) {
  Values<T> values = small_numbers<T>(count);
  if (write == Write::Product && !std::is_same_v<T, bool>) {
    for (T& value : values) value = static_cast<T>(value > 0 ? 1 : -1);
  }
  return values;
}

template <class T>
void merge(Write write, T& held, T value) {
  if (write == Write::Store) held = value;
  if (write == Write::Add || write == Write::Sum) held += value;
  if (write == Write::Product) held = std::multiplies<>()(held, value);
  if (write == Write::Max) held = std::max(held, value);
  if (write == Write::Min) held = std::min(held, value);
}

// Equal with the same sign, or both NaN.
template <class T>
bool identical(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
  } else {
    return a == b;
  }
}

template <class T>
testing::AssertionResult equal(const Values<T>& actual, const Values<T>& expected) {
  for (size_t i = 0; i < expected.size(); ++i) {
    if (actual[i] == expected[i] || identical(actual[i], expected[i])) continue;
    return testing::AssertionFailure() << name_of(dtype_of<T>) << " element " << i << " is "
                                       << actual[i] << ", not " << expected[i];
  }
  return testing::AssertionSuccess();
}

}  // namespace finegrad::kernels
