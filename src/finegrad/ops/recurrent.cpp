#include "finegrad/ops/recurrent.h"

#include "finegrad/ops/compose.h"
#include "finegrad/ops/layers.h"
#include "finegrad/trace/recorder.h"

namespace finegrad {
namespace {

// The hidden state, and an LSTM's memory.
using State = std::pair<Tensor, Tensor>;

State step(Cell cell, const Tensor& x, const State& state, const CellWeights& weights) {
  if (cell == Cell::Lstm) return lstm_cell(x, state.first, state.second, weights);
  if (cell == Cell::Gru) return {gru_cell(x, state.first, weights), Tensor()};
  return {rnn_cell(x, state.first, weights, cell == Cell::Tanh ? Op::Tanh : Op::Relu), Tensor()};
}

// The hidden state at each step of one layer in one direction. `state` becomes the last.
std::vector<Tensor> scan(Cell cell, std::span<const Tensor> steps, State& state,
                         std::span<const Tensor> weights, bool backwards) {
  CellWeights cell_weights{weights[0], weights[1], {}, {}};
  if (weights.size() == 4) cell_weights = {weights[0], weights[1], weights[2], weights[3]};
  std::vector<Tensor> hidden(steps.size());
  for (size_t i = 0; i < steps.size(); ++i) {
    std::optional<Recorder::Within> one_site_for_all;
    if (recorder != nullptr) one_site_for_all.emplace(recorder->site());
    const size_t t = backwards ? steps.size() - 1 - i : i;
    state = step(cell, steps[t], state, cell_weights);
    hidden[t] = state.first;
  }
  return hidden;
}

void expect_fit(const RecurrentLayers& layers, const Tensor& sequence,
                std::span<const Tensor> states) {
  constexpr std::string_view kOp = "rnn";
  const auto scans = std::ssize(layers.weights) / (layers.has_biases ? 4 : 2);
  expect_rank(kOp, sequence, 3);
  expect(sequence.numel() > 0 && states.size() == (layers.cell == Cell::Lstm ? 2 : 1), kOp,
         "a sequence with elements, and the cell's states", "shape ", sequence.shape());
  expect(scans > 0 && scans / (layers.bidirectional ? 2 : 1) == layers.depth &&
             layers.weights.size() % (layers.has_biases ? 4 : 2) == 0 &&
             (!layers.bidirectional || scans % 2 == 0),
         kOp, "weights for each layer and direction", layers.weights.size());
  for (const Tensor& state : states) {
    expect(state.rank() == 3 && state.size(0) == scans, kOp, "a state for each layer and direction",
           "shape ", state.shape());
  }
  if (sequence.size(layers.batch_first ? 1 : 0) > 1) {
    expect_small(kOp, states[0].size(1) * layers.weights[1].numel() / 16);
  }
}

}  // namespace

std::vector<Tensor> run_layers(const RecurrentLayers& layers, const Tensor& sequence,
                               std::span<const Tensor> states) {
  expect_fit(layers, sequence, states);
  const size_t each = layers.has_biases ? 4 : 2;
  std::vector<Tensor> steps = unbind(sequence, layers.batch_first ? 1 : 0);
  std::vector<Tensor> last_hidden;
  std::vector<Tensor> last_memory;
  const auto next_scan = [&](bool backwards) {
    const auto at = std::ssize(last_hidden);
    State state{states[0][at], states.size() == 2 ? states[1][at] : Tensor()};
    std::vector<Tensor> hidden =
        scan(layers.cell, steps, state, layers.weights.subspan(at * each, each), backwards);
    last_hidden.push_back(state.first);
    last_memory.push_back(state.second);
    return hidden;
  };
  Tensor outputs;
  for (int64_t layer = 0; layer < layers.depth; ++layer) {
    if (layer > 0) steps = unbind(outputs);
    outputs = stack(next_scan(false));
    if (!layers.bidirectional) continue;
    const Tensor both[] = {outputs, stack(next_scan(true))};
    outputs = cat(both, 2);
  }
  std::vector<Tensor> results = {layers.batch_first ? transpose(outputs, 0, 1) : outputs,
                                 stack(last_hidden)};
  if (states.size() == 2) results.push_back(stack(last_memory));
  return results;
}

}  // namespace finegrad
