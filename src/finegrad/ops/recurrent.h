// Whole recurrent layers, as in torch.nn, stepped by the cells of layers.h.
#pragma once

#include <span>

#include "finegrad/tape/tensor.h"

namespace finegrad {

enum class Cell : uint8_t { Tanh, Relu, Gru, Lstm };

struct RecurrentLayers {
  Cell cell;
  std::span<const Tensor> weights;  // for each layer and direction, in PyTorch's order
  bool has_biases;
  int64_t depth;
  bool bidirectional;
  bool batch_first;
};

// The last layer's outputs, and then each final state. An LSTM has two states and the others one,
// each [layers * directions, batch, features]. Throws for a sequence of large steps.
std::vector<Tensor> run_layers(const RecurrentLayers& layers, const Tensor& sequence,
                               std::span<const Tensor> states);

}  // namespace finegrad
