// The standard fixes its engines but not its distributions, so those are written out: a seed then
// gives the same numbers with every compiler.
#include "finegrad/nn/random.h"

#include <cmath>
#include <mutex>
#include <numbers>
#include <random>

#include "finegrad/ops/compose.h"
#include "finegrad/tensor/observer.h"
#include "finegrad/trace/tracing.h"

namespace finegrad {
namespace {

// The generator, held by one thread until the end of a scope.
class Draws {
 public:
  // An abandoned replay would draw again, which biases any branch on what was drawn.
  Draws() : lock_(mutex_) {
    refuse_replay("it uses random numbers; draw them outside and pass them as an argument");
  }

  std::mt19937& engine() const {
    static std::mt19937 shared(0);
    return shared;
  }
  uint64_t bits() const {
    const uint64_t high = engine()();
    return high << 32 | engine()();
  }
  // No more bits than the type holds, so that none rounds up to 1.
  double uniform(DType dtype) const {
    if (dtype == DType::Float32) return static_cast<double>(engine()() & 0xffffff) * 0x1p-24;
    return static_cast<double>(bits() & ((uint64_t{1} << 53) - 1)) * 0x1p-53;
  }
  double normal() const {
    const double radius = std::sqrt(-2 * std::log1p(-uniform(DType::Float64)));
    return radius * std::cos(2 * std::numbers::pi * uniform(DType::Float64));
  }

 private:
  static inline std::mutex mutex_;
  std::lock_guard<std::mutex> lock_;
};

template <class F>
Tensor drawn(std::string_view op, const Dims& shape, DType dtype, const F& next) {
  expect(is_floating(dtype), op, "a floating-point dtype", name_of(dtype));
  const Observed observed(op);
  std::vector<double> values(Layout::contiguous(shape)->numel);
  const Draws draws;
  for (double& value : values) value = next(draws);
  return to(tensor<double>(values, shape), dtype);
}

}  // namespace

void manual_seed(uint32_t seed) { Draws().engine().seed(seed); }

Tensor rand(const Dims& shape, DType dtype) {
  return drawn("rand", shape, dtype, [&](const Draws& draws) { return draws.uniform(dtype); });
}

Tensor randn(const Dims& shape, DType dtype) {
  return drawn("randn", shape, dtype, [](const Draws& draws) { return draws.normal(); });
}

Tensor randperm(int64_t count) {
  expect(count >= 0, "randperm", "a count that is not negative", count);
  std::vector<int64_t> order(count);
  const Draws draws;
  for (int64_t i = 0; i < count; ++i) {
    order[i] = i;
    std::swap(order[i], order[draws.bits() % static_cast<uint64_t>(i + 1)]);
  }
  return tensor<int64_t>(order, {count});
}

}  // namespace finegrad
