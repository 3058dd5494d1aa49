// The neuron_dag loop, forward and backward from at::Tensors: in libtorch, and wrapped.
#include <ATen/TensorOperators.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tanh.h>

#include <chrono>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>

#include "finegrad/libtorch/wrap.h"

namespace {

constexpr int64_t kInputs = 16, kNeurons = 500, kOutputs = 8, kFanIn = 8, kBatch = 32;
constexpr int kRounds = 15;
constexpr std::chrono::milliseconds kRoundTime(50);

// Each neuron reads a few arbitrary earlier units.
std::vector<int64_t> random_sources() {
  std::mt19937 random(0);
  std::vector<int64_t> units(kInputs + kNeurons);
  std::iota(units.begin(), units.end(), 0);
  std::vector<int64_t> sources;
  for (int64_t i = kInputs; i < kInputs + kNeurons; ++i) {
    std::sample(units.begin(), units.begin() + i, std::back_inserter(sources), kFanIn, random);
  }
  return sources;
}

// The same text serves both kinds of tensor.
struct Net {
  std::vector<int64_t> sources = random_sources();

  template <class Tensor>
  Tensor operator()(const Tensor& x, const Tensor& weight, const Tensor& bias) const {
    std::vector<Tensor> units = unbind_columns(x);
    for (int64_t i = 0; i < kNeurons; ++i) {
      Tensor total = bias[i];
      for (int64_t edge = i * kFanIn; edge < (i + 1) * kFanIn; ++edge) {
        total = total + units[sources[edge]] * weight[edge];
      }
      units.push_back(i < kNeurons - kOutputs ? tanh(total) : total);
    }
    return stack(std::vector(units.end() - kOutputs, units.end()), 1);
  }

  static std::vector<at::Tensor> unbind_columns(const at::Tensor& x) { return x.unbind(1); }
  static finegrad::Tensors unbind_columns(const finegrad::Tensor& x) { return unbind(x, 1); }
};

using Variables = std::vector<at::Tensor>;

struct Contender {
  const char* name;
  std::function<at::Tensor(const at::Tensor&, const at::Tensor&, const at::Tensor&)> net;
  std::vector<double> milliseconds = {};

  // The result, and the gradient of each input.
  Variables step(const Variables& inputs, const at::Tensor& seed) const {
    Variables results = {net(inputs[0], inputs[1], inputs[2])};
    results[0].backward(seed);
    for (const at::Tensor& x : inputs) results.push_back(std::exchange(x.mutable_grad(), {}));
    return results;
  }

  void time_a_round(const Variables& inputs, const at::Tensor& seed) {
    const auto start = std::chrono::steady_clock::now();
    std::chrono::duration<double, std::milli> spent{};
    int steps = 0;
    for (; spent < kRoundTime; spent = std::chrono::steady_clock::now() - start, ++steps) {
      step(inputs, seed);
    }
    milliseconds.push_back(spent.count() / steps);
    std::ranges::sort(milliseconds);
  }

  double median() const { return milliseconds[milliseconds.size() / 2]; }
};

Variables random_inputs() {
  return {at::randn({kBatch, kInputs}).requires_grad_(),
          at::randn({kNeurons * kFanIn}).div(std::sqrt(kFanIn)).requires_grad_(),
          at::randn({kNeurons}).div(10).requires_grad_()};
}

bool agree(const Variables& got, const Variables& expected) {
  return std::ranges::equal(got, expected, [](const at::Tensor& a, const at::Tensor& b) {
    return a.allclose(b, 1e-4, 1e-4);
  });
}

}  // namespace

int main() {
  const auto replayed = finegrad::libtorch::wrap(finegrad::jit(Net()));
  Contender contenders[] = {{"libtorch", Net()},
                            {"finegrad, eager", finegrad::libtorch::wrap(Net())},
                            {"finegrad, replayed", replayed}};
  const at::Tensor seed = at::randn({kBatch, kOutputs});
  for (int round = 0; round < kRounds; ++round) {
    const Variables inputs = random_inputs();
    const Variables expected = contenders[0].step(inputs, seed);
    for (Contender& contender : contenders) {
      for (int warming = 0; warming < 3; ++warming) {
        if (agree(contender.step(inputs, seed), expected)) continue;
        std::printf("%s gave other results than libtorch\n", contender.name);
        return 1;
      }
      contender.time_a_round(inputs, seed);
    }
  }
  std::printf("%-20s %10s %10s %9s\n", "neuron_dag", "median ms", "least ms", "speed-up");
  for (const Contender& contender : contenders) {
    std::printf("%-20s %10.3f %10.3f %8.1fx\n", contender.name, contender.median(),
                contender.milliseconds[0], contenders[0].median() / contender.median());
  }
  return replayed.replayed() ? 0 : 1;
}
