// A libtorch program with one fine-grained loop, which finegrad runs. It then tracks a step.
#include <finegrad/libtorch/track.h>
#include <finegrad/libtorch/wrap.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include <iostream>

namespace fg = finegrad;

namespace {

// A running mean along the rows, which keeps the share `decay` of its past.
fg::Tensor running_mean(const fg::Tensor& x, const fg::Tensor& decay) {
  fg::Tensors means = {x[0]};
  for (int64_t t = 1; t < x.size(0); ++t)
    means.push_back(decay * means.back() + (1 - decay) * x[t]);
  return stack(means);
}

const auto smooth = fg::libtorch::wrap(fg::jit(running_mean));

struct Net : torch::nn::Module {
  torch::nn::Linear linear1 = register_module("linear1", torch::nn::Linear(3, 16));
  torch::nn::Linear linear2 = register_module("linear2", torch::nn::Linear(16, 3));
  torch::Tensor inertia = register_parameter("inertia", torch::zeros({3}));

  torch::Tensor forward(const torch::Tensor& x) {
    return smooth(linear2(torch::relu(linear1(x))), inertia.sigmoid());
  }
};

}  // namespace

int main() {
  torch::manual_seed(0);
  const torch::Tensor x = torch::randn({200, 3});
  const torch::Tensor target = smooth(x, torch::full({3}, 0.8));
  Net net;
  torch::optim::SGD optimizer(net.parameters(), torch::optim::SGDOptions(0.2).momentum(0.9));
  const auto step = [&] {
    optimizer.zero_grad();
    torch::mse_loss(net.forward(x), target).backward();
    optimizer.step();
  };
  for (int i = 0; i < 1000; ++i) step();
  std::cout.precision(2);
  std::cout << (smooth.replayed() ? "replayed" : smooth.reason()) << "\ndecay "
            << net.inertia.sigmoid().mean().item<float>() << "\n\n";

  fg::libtorch::Track scope(net);
  step();
  scope.stop();
  std::cout << scope.report();
}
