// The sweeps of networks as routines on tensors, which a trace can hold. Results have no history.
#pragma once

#include "finegrad/dag/wiring.h"
#include "finegrad/ops/function.h"

namespace finegrad::dag {

// What to evaluate. Its operands are x, [..., n_inputs], and then each network's weight and bias.
struct Evaluation {
  std::vector<SharedWiring> wirings;
  bool all_units = false;      // the result has every unit's value, and not only the outputs'
  bool is_population = false;  // the result has a first dimension for the networks
};
using SharedEvaluation = std::shared_ptr<const Evaluation>;

// A wiring with its two evaluations, so that a call need not make them.
struct Network {
  explicit Network(Graph graph, const Wiring::Namer& name = {});
  const SharedEvaluation& evaluation(bool all_units) const {
    return evaluations[all_units ? 1 : 0];
  }

  SharedWiring wiring;
  SharedEvaluation evaluations[2];
};

constexpr size_t weight_of(size_t member) { return 1 + 2 * member; }
constexpr size_t bias_of(size_t member) { return 2 + 2 * member; }

// Throws ValueError unless the operands' shapes fit the networks, and the networks each other.
void check_shapes(const Evaluation& evaluation, std::span<const Dims* const> shapes);

// An evaluation for operands of known shapes and dtype. It holds no tensor.
class Problem {
 public:
  // Throws if the operands do not fit.
  Problem(SharedEvaluation evaluation, std::span<const Tensor> operands);

  const Evaluation& evaluation() const { return *evaluation_; }

  struct Forward {
    Tensor result;
    Tensor values;  // of all rows, for a backward pass; undefined unless they were asked for
  };
  Forward forward(std::span<const Tensor> operands, bool keep_values) const;

  // A gradient for each operand that is `wanted`, from that of the result. If `row_grads` is not
  // null, it receives what `finish_backward` reads.
  Tensors backward(std::span<const Tensor> operands, const Tensor& values, const Tensor& grad,
                   const std::vector<bool>& wanted, Tensor* row_grads = nullptr) const;
  // Those of further weights and biases.
  Tensors finish_backward(const Tensor& values, const Tensor& row_grads,
                          const std::vector<bool>& wanted) const;

 private:
  class Loop;
  enum class Part : uint8_t { Forward, Backward, FirstHalf, SecondHalf };

  Dims result_shape() const;
  Dims tiles_shape(int64_t Wiring::* rows) const;
  Tensors gradients(Part part, const std::vector<bool>& wanted,
                    std::span<const Tensor> inputs) const;

  SharedEvaluation evaluation_;
  Dims x_shape_;
  DType dtype_;
  int64_t batch_ = 1;
};

}  // namespace finegrad::dag
