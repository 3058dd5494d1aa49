#include "finegrad/dag/dag_net.h"

#include <atomic>

#include "finegrad/dag/evaluate.h"
#include "finegrad/dag/state.h"
#include "finegrad/nn/random.h"
#include "finegrad/ops/compose.h"

namespace finegrad::nn {
namespace {

uint64_t new_revision() {
  static std::atomic<uint64_t> revisions = 0;
  return ++revisions;
}

// A leaf with the entries of `parameter` that `origins` names, and zero for -1.
Tensor moved(const Tensor& parameter, std::span<const int64_t> origins) {
  const Tensor parts[] = {zeros({1}, parameter.dtype()), detach(parameter)};
  return index_select(cat(parts), 0, tensor(origins, {std::ssize(origins)}) + 1)
      .set_requires_grad(parameter.requires_grad());
}

void resize(Tensor& parameter, int64_t size) {
  if (parameter.numel() == size) return;
  parameter = zeros({size}, parameter.dtype()).set_requires_grad(parameter.requires_grad());
}

}  // namespace

DagNet::DagNet(int64_t n_inputs, int64_t n_outputs, std::vector<dag::Edge> edges,
               dag::Activation activation)
    : DagNet(dag::make_graph(n_inputs, n_outputs, std::move(edges), activation)) {}

DagNet::DagNet(dag::Graph graph) : network_(std::move(graph)), revision_(new_revision()) {
  const std::vector<double> spreads = network_.wiring->initial_spreads();
  const Dims shape{std::ssize(spreads)};
  weight =
      (randn(shape) * to(tensor<double>(spreads, shape), modes.default_float)).set_requires_grad();
  bias = zeros({network_.wiring->n_units()}).set_requires_grad();
}

Tensor DagNet::operator()(const Tensor& x) const {
  const Tensor operands[] = {x, weight, bias};
  return dag::evaluate(network_.evaluation(false), operands);
}

Tensor DagNet::all_units(const Tensor& x) const {
  const Tensor operands[] = {x, weight, bias};
  return dag::evaluate(network_.evaluation(true), operands);
}

Tensor DagNet::population(std::span<const DagNet> networks, const Tensor& x) {
  const auto evaluation = std::make_shared<dag::Evaluation>();
  evaluation->is_population = true;
  Tensors operands{x};
  for (const DagNet& network : networks) {
    evaluation->wirings.push_back(network.network_.wiring);
    operands.insert(operands.end(), {network.weight, network.bias});
  }
  return dag::evaluate(evaluation, operands);
}

dag::Origins DagNet::add_edges(const std::vector<dag::Edge>& edges) {
  return apply(dag::add_edges(graph(), edges));
}

dag::Origins DagNet::remove_edges(const std::vector<dag::Edge>& edges) {
  return apply(dag::remove_edges(graph(), edges));
}

dag::Origins DagNet::add_units(int64_t count, const dag::Unit& like) {
  dag::check_new_units(graph(), count);
  return apply(dag::add_units(graph(), std::vector(count, like)));
}

dag::Origins DagNet::remove_units(const std::vector<int64_t>& units) {
  return apply(dag::remove_units(graph(), units));
}

void DagNet::members(Members& add) {
  add("weight", weight);
  add("bias", bias);
  add(static_cast<Structure&>(*this));
}

NamedTensors DagNet::describe() const { return dag::state_of(graph()); }

std::function<void()> DagNet::restore(const NamedTensors& state) {
  dag::Network loaded(dag::graph_in(state));
  dag::check_same_ends(graph(), loaded.wiring->graph);
  std::function<void()> undo = [this, before = *this] { *this = before; };
  if (loaded.wiring->graph == graph()) return undo;
  resize(weight, loaded.wiring->n_edges());
  resize(bias, loaded.wiring->n_units());
  rewire(std::move(loaded));
  return undo;
}

dag::Origins DagNet::apply(dag::Edit edit) {
  dag::Network edited(std::move(edit.graph));
  Tensor new_weight = moved(weight, edit.origins.edges);
  bias = moved(bias, edit.origins.units);
  weight = std::move(new_weight);
  rewire(std::move(edited));
  return std::move(edit.origins);
}

void DagNet::rewire(dag::Network network) {
  network_ = std::move(network);
  revision_ = new_revision();
}

}  // namespace finegrad::nn
