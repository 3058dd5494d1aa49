#include "by_hand.h"

#include "../handwritten/neuron_dag.h"

namespace {

// A larger batch goes in tiles, which stay in the cache.
template <int kTile>
void run_tiles(const HandStep& s) {
  using Dag = NeuronDag<kTile>;
  for (int64_t at = 0; at < s.batch; at += kTile) {
    Dag::forward(s.count, s.sources, s.x + at * Dag::kInputs, s.weight, s.bias,
                 s.values + at * s.count, s.out + at * Dag::kOutputs);
  }
  const auto backward = [&](int64_t at, float* grad_weight, float* grad_bias) {
    Dag::backward(s.count, s.sources, s.weight, s.values + at * s.count,
                  s.grad + at * Dag::kOutputs, s.grad_x + at * Dag::kInputs, grad_weight,
                  grad_bias);
  };
  backward(0, s.grad_weight, s.grad_bias);
  if (s.batch == kTile) return;
  Eigen::ArrayXf weights((s.count - Dag::kInputs) * Dag::kFanIn);
  Eigen::ArrayXf biases(s.count);
  for (int64_t at = kTile; at < s.batch; at += kTile) {
    backward(at, weights.data(), biases.data());
    Eigen::ArrayXf::Map(s.grad_weight, weights.size()) += weights;
    Eigen::ArrayXf::Map(s.grad_bias, biases.size()) += biases;
  }
}

}  // namespace

void HandStep::run() const { batch == 1 ? run_tiles<1>(*this) : run_tiles<32>(*this); }
