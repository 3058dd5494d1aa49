// What an eager op costs in C++: recording it, running it forward and backward, and freeing it.
#include <benchmark/benchmark.h>

#include "finegrad/finegrad.h"

namespace {

using finegrad::Tensor;

constexpr int64_t kElements = 32;

// Each link of a chain takes the last result and a second leaf. All three keep values and gradients
// near 1, where no denormal number slows them.
Tensor add_link(const Tensor& x, const Tensor& y) { return x + y; }
Tensor mul_link(const Tensor& x, const Tensor& y) { return x * y; }
Tensor tanh_link(const Tensor& x, const Tensor&) { return finegrad::tanh(x); }

void chain(benchmark::State& state, Tensor (*link)(const Tensor&, const Tensor&)) {
  const int64_t length = state.range(0);
  const Tensor x = finegrad::full({kElements}, 0.5).set_requires_grad();
  const Tensor y = finegrad::ones({kElements}).set_requires_grad();
  for ([[maybe_unused]] const auto iteration : state) {
    Tensor last = x;
    for (int64_t i = 0; i < length; ++i) last = link(last, y);
    finegrad::sum(last).backward();
  }
  state.counters["per_op"] = {
      static_cast<double>(length),
      benchmark::Counter::kIsIterationInvariantRate | benchmark::Counter::kInvert};
}

BENCHMARK_CAPTURE(chain, add, add_link)->Arg(1000)->Unit(benchmark::kMicrosecond);
BENCHMARK_CAPTURE(chain, mul, mul_link)->Arg(1000)->Unit(benchmark::kMicrosecond);
BENCHMARK_CAPTURE(chain, tanh, tanh_link)->Arg(1000)->Unit(benchmark::kMicrosecond);
// Deep enough to overflow the stack if the sweep or the freeing recursed.
BENCHMARK_CAPTURE(chain, deep, add_link)->Arg(10'000'000)->Iterations(1)->Unit(benchmark::kSecond);

}  // namespace
