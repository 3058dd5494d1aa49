// Learns the weights of a filter that is written as plain loops over elements.
#include <cstdio>
#include <random>

#include "finegrad/finegrad.h"

using finegrad::Tensor;

Tensor filter(const Tensor& signal, const Tensor& weights) {
  Tensor out = finegrad::zeros({signal.size(0) - weights.size(0) + 1});
  for (int64_t t = 0; t < out.size(0); ++t) {
    for (int64_t k = 0; k < weights.size(0); ++k) out[t] += weights[k] * signal[t + k];
  }
  return out;
}

Tensor noise(int64_t length, std::mt19937& random) {
  std::normal_distribution<float> normal;
  Tensor signal = finegrad::zeros({length});
  for (int64_t t = 0; t < length; ++t) signal[t] = normal(random);
  return signal;
}

int main() {
  // Tensors come in as arguments: one that is captured prevents replay.
  auto loss_of = finegrad::jit([](const Tensor& signal, const Tensor& target, const Tensor& w) {
    return mean(square(filter(signal, w) - target));
  });

  const Tensor truth = finegrad::tensor({0.5F, -0.3F, 0.2F});
  const Tensor weights = finegrad::zeros({3}).set_requires_grad();
  std::mt19937 random(0);
  for (int step = 0; step < 12; ++step) {
    const Tensor signal = noise(500, random);
    const Tensor loss = loss_of(signal, filter(signal, truth), weights);
    loss.backward();
    std::printf("loss %.6f, %s\n", loss.item<float>(), loss_of.replayed() ? "replayed" : "eager");

    const finegrad::NoGrad no_grad;
    weights -= 0.3 * weights.grad();
    weights.clear_grad();
  }
  const std::vector<float> learned = weights.values<float>();
  std::printf("weights %.2f %.2f %.2f\n", learned[0], learned[1], learned[2]);
}
