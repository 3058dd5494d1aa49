#include "finegrad/nn/optimizers.h"

#include <cmath>
#include <unordered_set>

#include "finegrad/ops/compose.h"
#include "finegrad/tensor/observer.h"
#include "finegrad/trace/tracing.h"

namespace finegrad::nn {
namespace {

void expect_range(std::string_view op, std::string_view option, double value,
                  double limit = INFINITY) {
  if (!(value >= 0 && value < limit)) {
    fail(op, ": expected ", option, " in [0, ", limit, "), got ", value);
  }
}

Tensor decayed_gradient(const Tensor& parameter, double decay) {
  return decay == 0 ? parameter.grad() : parameter.grad() + decay * parameter;
}

// A running mean that starts from zero.
void blend(Tensor& mean, const Tensor& value, double kept) {
  mean = mean.defined() ? kept * mean + (1 - kept) * value : (1 - kept) * value;
}

}  // namespace

Optimizer::Optimizer(const Tensors& parameters) {
  if (parameters.empty()) fail("optimizer: expected parameters, got none");
  std::unordered_set<const Node*> leaves;
  for (const Tensor& x : parameters) {
    if (!x.defined()) fail("optimizer: parameter ", states_.size(), " is undefined");
    if (const Node* node = x.root().node.get()) {
      if (!node->is_leaf() || x.lineage()) {
        fail("optimizer: parameter ", states_.size(), " is not a leaf, so it keeps no gradient; ",
             "pass the tensor that it came from");
      }
      if (!leaves.insert(node).second) {
        fail("optimizer: parameter ", states_.size(), " is listed twice; list it once");
      }
    }
    states_.push_back({x});
  }
}

void Optimizer::step() {
  check_options();
  refuse_replay("it steps an optimizer");
  const NoGrad no_grad;
  const Observed pass(Observer::Pass::Optimizer);
  for (State& state : states_) {
    if (!state.parameter.grad().defined()) continue;
    ++state.steps;
    state.parameter -= change(state);
  }
}

void Optimizer::zero_grad() const {
  refuse_replay("it drops gradients");
  for (const State& state : states_) state.parameter.clear_grad();
}

void SGD::check_options() const {
  expect_range("SGD", "lr", options.lr);
  expect_range("SGD", "momentum", options.momentum);
  expect_range("SGD", "weight_decay", options.weight_decay);
}

Tensor SGD::change(State& state) const {
  const Tensor gradient = decayed_gradient(state.parameter, options.weight_decay);
  if (options.momentum == 0) return options.lr * gradient;
  Tensor& velocity = state.first_moment;
  velocity = velocity.defined() ? options.momentum * velocity + gradient : clone(gradient);
  return options.lr * velocity;
}

void Adam::check_options() const {
  for (const double beta : {options.beta1, options.beta2}) expect_range("Adam", "betas", beta, 1);
  expect_range("Adam", "lr", options.lr);
  expect_range("Adam", "eps", options.eps);
  expect_range("Adam", "weight_decay", options.weight_decay);
}

Tensor Adam::change(State& state) const {
  const Tensor gradient = decayed_gradient(state.parameter, options.weight_decay);
  blend(state.first_moment, gradient, options.beta1);
  blend(state.second_moment, square(gradient), options.beta2);
  // How much of each mean is made of gradients rather than of the zero that it started from.
  const auto filled = [&](double beta) { return 1 - std::pow(beta, state.steps); };
  const Tensor spread = sqrt(state.second_moment) / std::sqrt(filled(options.beta2)) + options.eps;
  return options.lr / filled(options.beta1) * state.first_moment / spread;
}

}  // namespace finegrad::nn
