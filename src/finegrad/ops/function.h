// Custom functions: values computed in any way, with a backward of the author's choosing.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "finegrad/tape/tensor.h"

namespace finegrad {

// What a custom backward is given. Gradients are recorded if the sweep creates a graph.
struct FunctionContext {
  // One for each output; undefined where none arrived. They must not be modified.
  std::span<const Tensor> grads;
  // With their history, if they are inputs or outputs and the sweep creates a graph.
  std::span<const Tensor> saved;
  // Whether each input's gradient is asked for.
  const std::vector<bool>& needs_grad;
  // The inputs' histories, for finegrad's own functions.
  std::span<const Edge> edges = {};
};

using Tensors = std::vector<Tensor>;

// What is left of a backward that has given some of its gradients.
struct Postponed {
  // Gives the others. The context's `grads` are the tensors in `kept`.
  std::function<Tensors(const FunctionContext&)> finish;
  Tensors kept;
  std::vector<size_t> unread;  // the saved tensors that `finish` can do without
};

// A plan keeps a function and uses it for later calls, so tensors belong in `saved`, not in here.
class Function : public Payload {
 public:
  virtual std::string_view name() const = 0;
  // One gradient for each input, undefined for none, in any shape that the input broadcasts to.
  virtual std::vector<Tensor> backward(const FunctionContext& context) = 0;

  // Whether asking for some gradients now and for the others later repeats no work.
  virtual bool is_separable() const { return false; }
  // For split passes: `backward`, of whose gradients those marked `later` may wait. If they do, it
  // fills `rest`. By default they wait if the function is separable.
  virtual Tensors first_half(const FunctionContext& context, const std::vector<bool>& later,
                             Postponed& rest);
};

// Returns `outputs` with a history that leads through `function` to `inputs`, if gradients are on
// and an input needs one. Otherwise, and for outputs that are not floating point, they come back as
// they are. Each result shares its output's memory, unless elements of that overlap. Undefined
// tensors are allowed in all three lists.
std::vector<Tensor> record_function(std::shared_ptr<Function> function,
                                    std::span<const Tensor> inputs, std::span<const Tensor> outputs,
                                    std::span<const Tensor> saved);

// A differentiable function from two callables. `forward(inputs, saved)` runs without gradients,
// and appends to `saved` what `backward` will read.
std::function<Tensors(const Tensors&)> custom_function(
    std::string name, std::function<Tensors(const Tensors& inputs, Tensors& saved)> forward,
    std::function<Tensors(const FunctionContext&)> backward);

}  // namespace finegrad
