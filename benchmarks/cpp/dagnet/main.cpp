// Times a DagNet's forward and backward passes beside the loop by hand, in turns.
//
//   dagnet_benchmark SECONDS BATCH SOURCE...
//
// The sources are those of each neuron of the neuron_dag workload in order. It prints the median
// seconds of a step by hand, of the DagNet on one thread and on two, and of its two passes alone,
// without a tape.
#include <omp.h>

#include <algorithm>
#include <chrono>
#include <iostream>

#include "by_hand.h"
#include "finegrad/autograd/grad.h"
#include "finegrad/dag/dag_net.h"
#include "finegrad/nn/random.h"
#include "finegrad/ops/compose.h"

namespace {

using namespace finegrad;

constexpr int64_t kInputs = 16, kOutputs = 8, kFanIn = 8;
constexpr double kTurnSeconds = 0.01;

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

float* floats(const Tensor& x) { return reinterpret_cast<float*>(x.view().data()); }

struct Contender {
  int threads;
  std::function<void()> step;
  std::vector<double> times = {};

  void take_turn() {
    omp_set_num_threads(threads);
    step();
    for (double start = now(), last = start; last < start + kTurnSeconds;) {
      step();
      const double time = now();
      times.push_back(time - std::exchange(last, time));
    }
  }
  double median() {
    std::ranges::sort(times);
    return times[times.size() / 2];
  }
};

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3 + kFanIn * kOutputs || (argc - 3) % kFanIn != 0) {
    std::cerr << "This is run by benchmarks/features/dagnet.py.\n";
    return 2;
  }
  const double seconds = std::stod(argv[1]);
  const int64_t batch = std::stoll(argv[2]);
  std::vector<int64_t> sources;
  std::vector<dag::Edge> edges;
  for (int i = 3; i < argc; ++i) {
    sources.push_back(std::stoll(argv[i]));
    edges.push_back({sources.back(), kInputs + (i - 3) / kFanIn});
  }
  const nn::DagNet net(kInputs, kOutputs, edges);
  const int64_t count = net.bias.numel();
  const Tensor x = randn({batch, kInputs}).set_requires_grad();
  const Tensor seed = randn({batch, kOutputs});
  const Tensors leaves{x, net.weight, net.bias};

  const Tensor values = zeros({count * batch});
  const Tensors expected{zeros(x.shape()), zeros(net.weight.shape()), zeros({count}),
                         zeros(seed.shape())};
  const HandStep by_hand{count,
                         batch,
                         sources.data(),
                         floats(x),
                         floats(net.weight),
                         floats(net.bias),
                         floats(seed),
                         floats(values),
                         floats(expected[3]),
                         floats(expected[0]),
                         floats(expected[1]),
                         floats(expected[2])};
  const auto step = [&] {
    const Tensor y = net(x);
    return grad({&y, 1}, leaves, {&seed, 1});
  };
  by_hand.run();
  Tensors found = step();
  found.push_back(net(x));
  for (size_t i = 0; i < found.size(); ++i) {
    if (amax(abs(found[i] - expected[i])) <= 1e-4 * amax(abs(expected[i]))) continue;
    std::cerr << "The DagNet and the loop by hand disagree.\n";
    return 1;
  }

  const dag::Problem problem(dag::Network(net.graph()).evaluation(false), leaves);
  const std::vector<bool> all(leaves.size(), true);
  const auto passes = [&] {
    problem.backward(leaves, problem.forward(leaves, true).values, seed, all);
  };
  Contender contenders[] = {{1, [&] { by_hand.run(); }}, {1, step}, {2, step}, {1, passes}};
  const double end = now() + seconds;
  do {
    for (Contender& contender : contenders) contender.take_turn();
  } while (now() < end);
  for (Contender& contender : contenders) std::cout << contender.median() << '\n';
}
