// The maths of the common layers, as in torch.nn.functional. A bias or a scale may be undefined.
#pragma once

#include <utility>

#include "finegrad/tape/tensor.h"

namespace finegrad {

// The row `padding` gets no gradient.
Tensor embedding(const Tensor& indices, const Tensor& weight, std::optional<int64_t> padding = {});
// With `classes` of -1, as many as the largest index needs, which a replay checks.
Tensor one_hot(const Tensor& indices, int64_t classes = -1);

// These two normalise over the last dimensions, which have the sizes `shape`.
Tensor layer_norm(const Tensor& x, const Dims& shape, const Tensor& scale = {},
                  const Tensor& bias = {}, double eps = 1e-5);
Tensor rms_norm(const Tensor& x, const Dims& shape, const Tensor& scale = {},
                std::optional<double> eps = {});
// Over the channels of dimension 1: by groups of them, or by statistics that are given.
Tensor group_norm(const Tensor& x, int64_t groups, const Tensor& scale = {},
                  const Tensor& bias = {}, double eps = 1e-5);
Tensor batch_norm(const Tensor& x, const Tensor& means, const Tensor& variances,
                  const Tensor& scale = {}, const Tensor& bias = {}, double eps = 1e-5);
Tensor normalize(const Tensor& x, double order = 2, const Dims& dims = {1}, double eps = 1e-12);
Tensor cosine_similarity(const Tensor& a, const Tensor& b, int64_t dim = 1, double eps = 1e-8);

// Scaled dot-product attention without a mask.
Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value,
                 std::optional<double> scale = {});

// A recurrent cell's parameters, with its gates stacked in PyTorch's order.
struct CellWeights {
  Tensor input;
  Tensor hidden;
  Tensor input_bias;
  Tensor hidden_bias;
};

// Inputs and states are [batch, features]. `activation` is Op::Tanh or Op::Relu.
Tensor rnn_cell(const Tensor& x, const Tensor& hidden, const CellWeights& weights, Op activation);
Tensor gru_cell(const Tensor& x, const Tensor& hidden, const CellWeights& weights);
// The new hidden state and memory.
std::pair<Tensor, Tensor> lstm_cell(const Tensor& x, const Tensor& hidden, const Tensor& memory,
                                    const CellWeights& weights);

}  // namespace finegrad
