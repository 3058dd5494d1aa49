#include "finegrad/dag/routines.h"

#include "finegrad/dag/sweeps.h"
#include "finegrad/nn/packed_routine.h"
#include "finegrad/ops/compose.h"
#include "finegrad/tensor/pool_vector.h"

namespace finegrad::dag {
namespace {

int64_t width_of(const Wiring& wiring, bool all_units) {
  return all_units ? wiring.n_units() : wiring.graph.n_outputs;
}

}  // namespace

Network::Network(Graph graph, const Wiring::Namer& name)
    : wiring(std::make_shared<Wiring>(std::move(graph), name)),
      evaluations{std::make_shared<Evaluation>(Evaluation{{wiring}, false}),
                  std::make_shared<Evaluation>(Evaluation{{wiring}, true})} {}

void check_shapes(const Evaluation& evaluation, std::span<const Dims* const> shapes) {
  const size_t count = evaluation.wirings.size();
  if (count == 0) fail<ValueError>("DagNet: expected a population of one or more, got none.");
  expect(shapes.size() == 1 + 2 * count, "DagNet", "x, and two parameters for each network",
         shapes.size(), " operands for ", count);
  const Dims& x = *shapes[0];
  for (size_t m = 0; m < count; ++m) {
    const Wiring& wiring = *evaluation.wirings[m];
    const auto who = [&] {
      return evaluation.is_population ? "DagNet " + std::to_string(m) + " of the population"
                                      : "DagNet";
    };
    if (x.empty() || x.back() != wiring.graph.n_inputs) {
      fail<ValueError>(who(), ": expected x of shape [..., ", wiring.graph.n_inputs,
                       "], with a column for each input, got ", x, ".");
    }
    const int64_t width = width_of(*evaluation.wirings[0], evaluation.all_units);
    if (width_of(wiring, evaluation.all_units) != width) {
      fail<ValueError>(who(), ": expected ", width, evaluation.all_units ? " units" : " outputs",
                       " as the first has, got ", width_of(wiring, evaluation.all_units), ".");
    }
    if (!(*shapes[weight_of(m)] == Dims{wiring.n_edges()}) ||
        !(*shapes[bias_of(m)] == Dims{wiring.n_units()})) {
      fail<ValueError>(who(), ": expected a weight of shape [", wiring.n_edges(),
                       "] and a bias of shape [", wiring.n_units(), "], got ",
                       *shapes[weight_of(m)], " and ", *shapes[bias_of(m)],
                       ". The edit methods change their sizes.");
    }
  }
}

// Forward reads the operands, and gives the result and perhaps the values. The other parts give the
// gradients that are wanted, and FirstHalf then those of the rows. They read the values, and then
// either the result's gradient and the weights, or in SecondHalf the rows' gradients.
class Problem::Loop final : public PackedRoutine {
 public:
  Loop(Problem problem, Part part, std::vector<bool> wanted = {})
      : problem_(std::move(problem)), part_(part), wanted_(std::move(wanted)) {}

  std::string_view name() const override {
    constexpr std::string_view kNames[] = {"dag_forward", "dag_backward", "dag_backward_input",
                                           "dag_backward_weight"};
    return kNames[static_cast<int>(part_)];
  }

  int64_t work() const override {
    int64_t edges = 0;
    for (const SharedWiring& wiring : problem_.evaluation().wirings) edges += wiring->n_edges();
    return work_of(edges, problem_.batch_);
  }

 private:
  bool fills_outputs() const override { return true; }

  void run_packed(std::span<const Array> outputs, std::span<const Array> inputs) const override {
    const Evaluation& evaluation = problem_.evaluation();
    PoolVector<Member> members(evaluation.wirings.size());
    for (size_t m = 0; m < members.size(); ++m) members[m].wiring = evaluation.wirings[m].get();
    const Pass pass{members, problem_.dtype_, problem_.batch_, evaluation.all_units};
    if (part_ != Part::Forward) return run_backward(pass, members, outputs, inputs);
    for (size_t m = 0; m < members.size(); ++m) {
      members[m].weight = inputs[weight_of(m)].data;
      members[m].bias = inputs[bias_of(m)].data;
    }
    sweep_forward(pass, inputs[0].data, outputs[0].data,
                  outputs.size() > 1 ? outputs[1].data : nullptr);
  }

  void run_backward(const Pass& pass, std::span<Member> members, std::span<const Array> outputs,
                    std::span<const Array> inputs) const {
    const Array* next = outputs.data();
    const auto output = [&](size_t operand) { return wanted_[operand] ? next++->data : nullptr; };
    std::byte* grad_x = output(0);
    for (size_t m = 0; m < members.size(); ++m) {
      if (part_ != Part::SecondHalf) members[m].weight = inputs[2 + m].data;
      members[m].grad_weight = output(weight_of(m));
      members[m].grad_bias = output(bias_of(m));
    }
    if (part_ == Part::SecondHalf) {
      return sweep_backward(pass, inputs[0].data, nullptr, inputs[1].data, nullptr);
    }
    sweep_backward(pass, inputs[0].data, inputs[1].data,
                   part_ == Part::FirstHalf ? next->data : nullptr, grad_x);
  }

  Problem problem_;
  Part part_;
  std::vector<bool> wanted_;
};

Problem::Problem(SharedEvaluation evaluation, std::span<const Tensor> operands)
    : evaluation_(std::move(evaluation)) {
  PoolVector<const Dims*> shapes;
  shapes.reserve(operands.size());
  for (const Tensor& operand : operands) {
    if (!operand.defined())
      fail<TypeError>("DagNet: expected x, weight and bias, but one is unset");
    if (!is_floating(operand.dtype()) || operand.dtype() != operands[0].dtype()) {
      fail<TypeError>("DagNet: expected x and the parameters in one floating-point dtype, got ",
                      name_of(operands[0].dtype()), " x and ",
                      name_of((shapes.empty() ? operands.back() : operand).dtype()),
                      " parameters. Convert one of them.");
    }
    shapes.push_back(&operand.shape());
  }
  check_shapes(*evaluation_, shapes);
  x_shape_ = operands[0].shape();
  dtype_ = operands[0].dtype();
  for (int i = 0; i + 1 < x_shape_.size(); ++i) batch_ *= x_shape_[i];
}

Dims Problem::result_shape() const {
  Dims shape = x_shape_;
  shape[shape.size() - 1] = width_of(*evaluation_->wirings[0], evaluation_->all_units);
  if (evaluation_->is_population) shape.insert(0, std::ssize(evaluation_->wirings));
  return shape;
}

Dims Problem::tiles_shape(int64_t Wiring::* rows) const {
  int64_t size = 0;
  for (const SharedWiring& wiring : evaluation_->wirings) {
    size += tiles_size((*wiring).*rows, batch_, dtype_);
  }
  return {size};
}

Problem::Forward Problem::forward(std::span<const Tensor> operands, bool keep_values) const {
  const OutputSpec specs[] = {{result_shape(), dtype_}, {tiles_shape(&Wiring::value_rows), dtype_}};
  Tensors results =
      run_routine(std::allocate_shared<Loop>(PoolAllocator<Loop>(), *this, Part::Forward),
                  std::span(specs).first(keep_values ? 2 : 1), operands);
  return {std::move(results[0]), keep_values ? std::move(results[1]) : Tensor()};
}

Tensors Problem::backward(std::span<const Tensor> operands, const Tensor& values,
                          const Tensor& grad, const std::vector<bool>& wanted,
                          Tensor* row_grads) const {
  expect(wanted.size() == operands.size() && values.dtype() == dtype_ && grad.dtype() == dtype_ &&
             grad.shape() == result_shape() && values.shape() == tiles_shape(&Wiring::value_rows),
         "DagNet", "what the forward pass saved", "tensors that have since changed shape or dtype");
  PoolVector<Tensor> inputs;
  inputs.reserve(operands.size());
  inputs.insert(inputs.end(), {values, grad});
  for (size_t m = 0; m < evaluation_->wirings.size(); ++m) inputs.push_back(operands[weight_of(m)]);
  if (row_grads == nullptr) return gradients(Part::Backward, wanted, inputs);
  Tensors found = gradients(Part::FirstHalf, wanted, inputs);
  *row_grads = std::move(found.back());
  found.pop_back();
  return found;
}

Tensors Problem::finish_backward(const Tensor& values, const Tensor& row_grads,
                                 const std::vector<bool>& wanted) const {
  const Tensor inputs[] = {values, row_grads};
  return gradients(Part::SecondHalf, wanted, inputs);
}

// One for each operand, and after a FirstHalf those of the rows.
Tensors Problem::gradients(Part part, const std::vector<bool>& wanted,
                           std::span<const Tensor> inputs) const {
  const std::vector<SharedWiring>& wirings = evaluation_->wirings;
  PoolVector<OutputSpec> specs;
  specs.reserve(wanted.size() + 1);
  if (wanted[0]) specs.push_back({x_shape_, dtype_});
  const bool sums_members = wanted[0] && evaluation_->is_population;
  if (sums_members) specs[0].shape.insert(0, std::ssize(wirings));
  for (size_t m = 0; m < wirings.size(); ++m) {
    if (wanted[weight_of(m)]) specs.push_back({{wirings[m]->n_edges()}, dtype_});
    if (wanted[bias_of(m)]) specs.push_back({{wirings[m]->n_units()}, dtype_});
  }
  if (part == Part::FirstHalf) specs.push_back({tiles_shape(&Wiring::grad_rows), dtype_});
  Tensors results = run_routine(
      std::allocate_shared<Loop>(PoolAllocator<Loop>(), *this, part, wanted), specs, inputs);
  Tensors found(wanted.size());
  auto next = results.begin();
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (wanted[i]) found[i] = std::move(*next++);
  }
  if (sums_members) found[0] = sum(found[0], {0});
  if (part == Part::FirstHalf) found.push_back(std::move(*next));
  return found;
}

}  // namespace finegrad::dag
