#include "finegrad/dag/dag_net.h"

#include <atomic>

#include "finegrad/dag/evaluate.h"
#include "finegrad/dag/state.h"
#include "finegrad/nn/random.h"
#include "finegrad/ops/compose.h"

namespace finegrad::nn {
namespace {

Tensor evaluate(const dag::SharedWiring& wiring, bool all_units,
                std::initializer_list<Tensor> operands) {
  return dag::evaluate(std::make_shared<dag::Evaluation>(dag::Evaluation{{wiring}, all_units}),
                       operands);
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

DagNet::DagNet(dag::Graph graph) {
  rewire(std::make_shared<dag::Wiring>(std::move(graph)));
  const std::vector<double> spreads = wiring_->initial_spreads();
  const Dims shape{wiring_->n_edges()};
  weight =
      (randn(shape) * to(tensor<double>(spreads, shape), modes.default_float)).set_requires_grad();
  bias = zeros({wiring_->n_units()}).set_requires_grad();
}

Tensor DagNet::operator()(const Tensor& x) const {
  return evaluate(wiring_, false, {x, weight, bias});
}

Tensor DagNet::all_units(const Tensor& x) const {
  return evaluate(wiring_, true, {x, weight, bias});
}

Tensor DagNet::population(std::span<const DagNet> networks, const Tensor& x) {
  const auto evaluation = std::make_shared<dag::Evaluation>();
  evaluation->is_population = true;
  Tensors operands{x};
  for (const DagNet& network : networks) {
    evaluation->wirings.push_back(network.wiring_);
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
  auto wiring = std::make_shared<dag::Wiring>(dag::graph_in(state));
  dag::check_same_ends(graph(), wiring->graph);
  std::function<void()> undo = [this, before = *this] { *this = before; };
  if (wiring->graph == graph()) return undo;
  resize(weight, wiring->n_edges());
  resize(bias, wiring->n_units());
  rewire(std::move(wiring));
  return undo;
}

dag::Origins DagNet::apply(dag::Edit edit) {
  auto wiring = std::make_shared<dag::Wiring>(std::move(edit.graph));
  Tensor new_weight = moved(weight, edit.origins.edges);
  bias = moved(bias, edit.origins.units);
  weight = std::move(new_weight);
  rewire(std::move(wiring));
  return std::move(edit.origins);
}

void DagNet::rewire(dag::SharedWiring wiring) {
  static std::atomic<uint64_t> revisions = 0;
  wiring_ = std::move(wiring);
  revision_ = ++revisions;
}

}  // namespace finegrad::nn
