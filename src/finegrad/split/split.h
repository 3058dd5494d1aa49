// finegrad::split: forward, the inputs' gradients and the weights' gradients as separate passes.
#pragma once

#include "finegrad/nn/module.h"
#include "finegrad/split/programs.h"
#include "finegrad/split/split_tape.h"

namespace finegrad {

// What one forward pass keeps for its backward. Many may be alive, and be used in any order.
class SavedTensors {
 public:
  // What the passes to come will read, apart from the module's parameters.
  std::vector<SavedTensor> tensors() const { return tape_.tensors(); }
  int64_t nbytes() const;

 private:
  friend class BackwardPasses;
  struct Weight {
    std::string name;
    Tensor tensor;
    uint64_t stamp;
  };

  SavedTensors(SplitTape tape, std::vector<Weight> weights)
      : tape_(std::move(tape)), weights_(std::move(weights)) {}
  SplitTape& tape_for(std::string_view pass);
  // Of a tensor for each leaf, takes off those of the weights.
  NamedTensors take_weights(Tensors& gradients) const;

  SplitTape tape_;
  std::vector<Weight> weights_;
};

// A line for each tensor, and the total.
std::ostream& operator<<(std::ostream& out, const SavedTensors& saved);

// All of split passes but `forward`. An input's gradient is undefined if it does not require one or
// none reaches it; such a weight is left out. A spent `saved`, or one whose weights have changed,
// is an error.
class BackwardPasses {
 public:
  // `grad_out` has a gradient for each output, undefined for none. The result has one for each
  // tensor among the arguments of `forward`.
  static Tensors backward_input(SavedTensors& saved, const Tensors& grad_out);
  // After `backward_input`, at any time.
  static NamedTensors backward_weight(SavedTensors& saved);
  static std::pair<Tensors, NamedTensors> backward(SavedTensors& saved, const Tensors& grad_out);

  // The three programs of the first call.
  friend std::ostream& operator<<(std::ostream& out, const BackwardPasses& passes);

 protected:
  // Runs `body` with new leaves for the parameters, and tells it whether to use a plan. Its results
  // lose their history, which is in what this returns.
  SavedTensors record(nn::Module& module, const Tensors& inputs, Tensors& outputs,
                      const std::function<Tensors(bool planned)>& body);

  // A new leaf in the place of each tensor that requires a gradient. All tensors join `inputs`.
  static Tensor cut(const Tensor& argument, Tensors& inputs);
  static Tensors cut(const Tensors& arguments, Tensors& inputs);
  template <class T>
    requires std::is_arithmetic_v<T> || std::is_enum_v<T>
  static T cut(T argument, Tensors& /*inputs*/) {
    return argument;
  }

 private:
  bool planned_ = false;
  mutable std::optional<Programs> programs_;
};

// What `split` returns. `F` is bound by the rules of `jit`, as a call of many small ops is
// replayed.
template <class F>
class SplitPasses : public BackwardPasses {
 public:
  SplitPasses(nn::Module& module, F function)
      : module_(&module), function_(function), jitted_(module, std::move(function)) {}

  // The result of `F` without a history, and what its backward needs.
  template <class... Arguments>
  auto forward(const Arguments&... arguments) {
    Tensors inputs;
    // Braces, so that the arguments are taken in order.
    const std::tuple<decltype(cut(arguments, inputs))...> passed{cut(arguments, inputs)...};
    constexpr bool kIsOne = TensorLike<decltype(std::apply(std::as_const(function_), passed))>;
    Tensors outputs;
    SavedTensors saved = record(*module_, inputs, outputs, [&](bool planned) {
      if (planned) return Tensors{std::apply(jitted_, passed)};
      return Tensors{std::apply(std::as_const(function_), passed)};
    });
    if constexpr (kIsOne) {
      return std::pair(outputs[0], std::move(saved));
    } else {
      return std::pair(std::move(outputs), std::move(saved));
    }
  }

  // Whether the last forward was a replay.
  bool replayed() const { return jitted_.replayed(); }

 private:
  nn::Module* module_;
  F function_;
  nn::JittedModule<F> jitted_;
};

// For a function that refers to `module`, whose parameters are the weights. The module must outlive
// the result.
template <class F>
SplitPasses<F> split(nn::Module& module, F function) {
  return {module, std::move(function)};
}

// For a module that can be called.
template <std::derived_from<nn::Module> M>
auto split(M& module) {
  return split(module, [&module](const auto&... arguments) { return module(arguments...); });
}

// For a function without weights.
template <class F>
  requires(!std::derived_from<F, nn::Module>)
SplitPasses<F> split(F function) {
  static struct : nn::Module {
    void members(nn::Members& /*add*/) override {}
  } no_weights;
  return {no_weights, std::move(function)};
}

}  // namespace finegrad
