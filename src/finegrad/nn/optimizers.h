// PyTorch's SGD and Adam. A step skips the parameters that have no gradient, and `options` may be
// changed between steps.
#pragma once

#include "finegrad/ops/function.h"

namespace finegrad::nn {

class Optimizer {
 public:
  virtual ~Optimizer() = default;

  void step();
  // Drops the parameters' gradients.
  void zero_grad() const;

 protected:
  // What an optimizer remembers of one parameter.
  struct State {
    Tensor parameter;
    int64_t steps = 0;
    Tensor first_moment = {};
    Tensor second_moment = {};
  };

  explicit Optimizer(const Tensors& parameters);

 private:
  virtual void check_options() const = 0;
  // What to subtract from the parameter.
  virtual Tensor change(State& state) const = 0;

  std::vector<State> states_;
};

class SGD final : public Optimizer {
 public:
  struct Options {
    double lr = 1e-3;
    double momentum = 0;
    double weight_decay = 0;
  };
  SGD(const Tensors& parameters, const Options& given) : Optimizer(parameters), options(given) {}

  Options options;

 private:
  void check_options() const override;
  Tensor change(State& state) const override;
};

class Adam final : public Optimizer {
 public:
  struct Options {
    double lr = 1e-3;
    double beta1 = 0.9;
    double beta2 = 0.999;
    double eps = 1e-8;
    double weight_decay = 0;
  };
  Adam(const Tensors& parameters, const Options& given) : Optimizer(parameters), options(given) {}

  Options options;

 private:
  void check_options() const override;
  Tensor change(State& state) const override;
};

}  // namespace finegrad::nn
