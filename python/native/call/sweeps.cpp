#include "native/call/sweeps.h"

#include "finegrad/autograd/components.h"
#include "finegrad/ops/create.h"
#include "finegrad/ops/elementwise.h"
#include "finegrad/ops/function.h"
#include "finegrad/trace/portable.h"
#include "native/call/fallback.h"
#include "native/call/state.h"

namespace finegrad::python {
namespace {

// Null and None give nothing, and a tensor gives itself.
std::vector<PyObject*> listed(PyObject* object) {
  if (object == nullptr || object == Py_None) return {};
  if (!is_list_or_tuple(object)) return {object};
  return {items_of(object).begin(), items_of(object).end()};
}

// Nothing unless finegrad holds each, and each requires a gradient.
std::optional<Tensors> differentiable(PyObject* objects) {
  Tensors tensors;
  for (PyObject* object : listed(objects)) {
    const Tensor* value = tensor_of(object);
    if (value == nullptr || !value->requires_grad()) return std::nullopt;
    tensors.push_back(*value);
  }
  return tensors;
}

// Where a sweep starts, from the first four arguments that all three functions have in some order.
struct Start {
  Tensors outputs;
  Tensors seeds;
  GradOptions options;
};

std::optional<Start> start_of(const Arguments& arguments, size_t seeds_at, const char* seeds_name) {
  std::optional<Tensors> outputs = differentiable(arguments.values[0]);
  std::vector<PyObject*> given = listed(argument(arguments, seeds_at, seeds_name));
  if (!outputs || (!given.empty() && given.size() != outputs->size())) return std::nullopt;
  given.resize(outputs->size(), Py_None);
  const bool create_graph = flag(arguments, seeds_at + 2, "create_graph", false);
  if (!create_graph) ++Portable::stopped_gradients;
  Start start{std::move(*outputs),
              {},
              {flag(arguments, seeds_at + 1, "retain_graph", create_graph), create_graph}};
  for (size_t i = 0; i < given.size(); ++i) {
    const Tensor& output = start.outputs[i];
    const Tensor* seed = tensor_of(given[i]);
    if (given[i] == Py_None && output.numel() == 1) {
      start.seeds.push_back(ones(output.shape(), output.dtype()));
    } else if (seed != nullptr && seed->shape() == output.shape()) {
      start.seeds.push_back(to(*seed, output.dtype()));
    } else {
      return std::nullopt;
    }
  }
  return start;
}

nb::object sweep_to_inner_leaves(const Arguments& arguments, const char* seeds_name,
                                 size_t inputs_at) {
  const std::optional<Start> start = start_of(arguments, 1, seeds_name);
  if (!start || !listed(argument(arguments, inputs_at, "inputs")).empty()) return {};
  for (const Component& component : components(start->outputs)) {
    for (const Ref<Node>& leaf : component.leaves) {
      if (source_of(leaf.get()) != nullptr) return {};
    }
  }
  backward(start->outputs, start->seeds, start->options);
  return nb::none();
}

// Whether the gradient of `input` may involve more than the tape: hooks on the torch tensor, or a
// path through the history that another import has in PyTorch.
bool involves_pytorch(PyObject* input) {
  PyObject* real = unwrapped(input);
  if (is_native(real)) return false;
  for (const Import& other : nearest_call()->imports.all()) {
    if (!other.real.is(real) && other.source && other.source->snapshot) return true;
  }
  const Quiet quiet;
  return is_true(nb::getattr(real, FINEGRAD_NAME("_backward_hooks")));
}

// Applies `allow_unused` and `materialize_grads`.
nb::object deliver(const nb::list& gradients, std::span<PyObject* const> inputs,
                   const Arguments& arguments) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!nb::object(gradients[i]).is_none()) continue;
    if (flag(arguments, 8, "materialize_grads", false)) {
      const nb::handle input = inputs[i];
      const nb::object zeros = input.attr("new_zeros")(input.attr("shape"));
      gradients[i] = zeros.attr("requires_grad_")(flag(arguments, 4, "create_graph", false));
    } else if (!flag(arguments, 6, "allow_unused", false)) {
      fail("The differentiated Tensor at index ", i,
           " appears to not have been used in the graph. ",
           "Set allow_unused=True if this is the desired behavior.");
    }
  }
  return nb::tuple(gradients);
}

}  // namespace

nb::object tensor_backward(nb::handle /*function*/, const Arguments& arguments) {
  return sweep_to_inner_leaves(arguments, "gradient", 4);
}

nb::object autograd_backward(nb::handle /*function*/, const Arguments& arguments) {
  return sweep_to_inner_leaves(arguments, "grad_tensors", 5);
}

nb::object autograd_grad(nb::handle function, const Arguments& arguments) {
  if (arguments.count != 2) return {};
  if (flag(arguments, 7, "is_grads_batched", false))
    return call_with(nb::getattr(pytorch.engine, "grad_by_rows"), arguments);
  const std::optional<Start> start = start_of(arguments, 2, "grad_outputs");
  const std::optional<Tensors> inputs = differentiable(arguments.values[1]);
  const std::vector<PyObject*> objects = listed(arguments.values[1]);
  if (!start || !inputs || std::ranges::any_of(objects, involves_pytorch))
    return run_in_pytorch(function, arguments, "autograd.grad reaches beyond the call");
  require_certain_gradient(start->outputs, *inputs);
  nb::list gradients;
  for (Tensor& gradient : grad(start->outputs, *inputs, start->seeds, start->options))
    gradients.append(wrapped_or_none(std::move(gradient)));
  return deliver(gradients, objects, arguments);
}

}  // namespace finegrad::python
