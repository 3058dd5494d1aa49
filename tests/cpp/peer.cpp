// The C++ side of tests/python/cpp: `peer TASK IN OUT` turns one safetensors file into another.
#include <iostream>

#include "finegrad/finegrad.h"

namespace finegrad {
namespace {

struct Net : nn::Module {
  nn::Sequential image{nn::Conv2d(2, 3, {3, 2}, {.stride = {2, 1}, .padding = {1, 0}}), relu,
                       [](const Tensor& x) { return flatten(adaptive_avg_pool2d(x, {2, 3}), 1); },
                       nn::Linear(18, 4)};
  nn::Embedding word{5, 4};

  void members(nn::Members& add) override {
    add("image", image);
    add("word", word);
  }
};

Tensor pop(NamedTensors& file, const std::string& name) { return file.extract(name).mapped(); }

// `file` holds a batch beside the weights.
template <class Optimizer>
NamedTensors trained(NamedTensors file, const typename Optimizer::Options& options) {
  const Tensors batch = {pop(file, "images"), pop(file, "words"), pop(file, "labels")};
  Net net;
  net.load_state_dict(file);
  Optimizer optimizer(net.parameters(), options);
  auto loss_of = jit(net, [&](const Tensors& given) {
    return cross_entropy(net.image(given[0]) + net.word(given[1]), given[2]);
  });
  for (int step = 0; step < 6; ++step) {
    optimizer.zero_grad();
    loss_of(batch).backward();
    optimizer.step();
  }
  if (!loss_of.replayed()) fail("the last step was not replayed: ", loss_of.reason());
  return net.state_dict();
}

NamedTensors perform(const std::string& task, const NamedTensors& file) {
  if (task == "sgd") return trained<nn::SGD>(file, {0.1, 0.9, 0.01});
  if (task == "adam") return trained<nn::Adam>(file, {0.01, 0.8, 0.9, 1e-4, 0.01});
  if (task == "initialise") {
    manual_seed(file.at("seed").item<int32_t>());
    return Net().state_dict();
  }
  if (task != "copy") fail("there is no task ", task);
  return file;
}

}  // namespace
}  // namespace finegrad

int main(int argc, char** argv) try {
  if (argc != 4) finegrad::fail("usage: peer TASK IN OUT");
  finegrad::save_safetensors(argv[3],
                             finegrad::perform(argv[1], finegrad::load_safetensors(argv[2])));
} catch (const finegrad::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
