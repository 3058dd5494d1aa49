// The module for an unstructured network, in which any neuron may read any earlier one.
#pragma once

#include "finegrad/dag/routines.h"
#include "finegrad/nn/module.h"

namespace finegrad::nn {

// `weight` has an entry for each edge in the order given, and `bias` one for each unit. The
// inputs' biases are not used.
class DagNet : public Module, private Structure {
 public:
  // The first units are the inputs, and the last are the outputs, which are linear.
  DagNet(int64_t n_inputs, int64_t n_outputs, std::vector<dag::Edge> edges,
         dag::Activation activation = dag::Activation::Tanh);
  explicit DagNet(dag::Graph graph);

  // [..., n_inputs] to [..., n_outputs].
  Tensor operator()(const Tensor& x) const;
  // [..., n_inputs] to the value of every unit.
  Tensor all_units(const Tensor& x) const;
  // The outputs of each network, [networks, ..., n_outputs].
  static Tensor population(std::span<const DagNet> networks, const Tensor& x);

  const dag::Graph& graph() const { return network_.wiring->graph; }

  // An edit makes new parameters, with the values that survive and zeros for the rest, so it needs
  // a new optimizer. If it throws, nothing has changed.
  dag::Origins add_edges(const std::vector<dag::Edge>& edges);
  dag::Origins remove_edges(const std::vector<dag::Edge>& edges);
  dag::Origins add_units(int64_t count, const dag::Unit& like = {dag::Activation::Tanh});
  dag::Origins remove_units(const std::vector<int64_t>& units);

  void members(Members& add) override;

  Tensor weight;
  Tensor bias;

 private:
  NamedTensors describe() const override;
  std::function<void()> restore(const NamedTensors& state) override;
  uint64_t revision() const override { return revision_; }

  dag::Origins apply(dag::Edit edit);
  void rewire(dag::Network network);

  dag::Network network_;
  uint64_t revision_;
};

}  // namespace finegrad::nn
