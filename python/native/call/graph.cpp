#include "native/call/graph.h"

#include <numeric>

#include "native/call/graph_part.h"
#include "native/call/placement.h"
#include "native/call/swaps.h"

namespace finegrad::python {
namespace {

// These last as long as the process.
struct Known {
  nb::handle node, follow_hooks, anchor;
};
Known known;

// The hooks of a node's own output are noted when the first is registered.
Remembered remember(const Result& result, nb::handle output) {
  Remembered remembered{result.value, result.is_exact, version_of(result.real), {}};
  const auto watch = [&](nb::handle real) {
    remembered.watchers.emplace_back(nb::weakref(real));
    if (!real.is(output) || !real.attr(FINEGRAD_NAME("_backward_hooks")).is_none())
      remembered.watchers.emplace_back(nb::weakref(known.follow_hooks(real)));
  };
  watch(result.real);
  if (result.owner) watch(result.owner);
  const nb::object base =
      result.was_written ? result.real.attr(FINEGRAD_NAME("_base")) : nb::none();
  if (!base.is_none()) watch(base);
  return remembered;
}

void note_hooks(GraphPart& part, size_t level, nb::handle output, const nb::object& hooks) {
  // During its delivery a level has no end yet, and `remember` is still to come.
  if (level + 1 >= part.first_result.size()) return;
  for (size_t i = part.first_result[level]; i < part.first_result[level + 1]; ++i) {
    if (part.results[i].watchers[0]().is(output))
      part.results[i].watchers.emplace_back(nb::weakref(hooks));
  }
}

// The forward of a node: (node, part, ...). Below the top level, its last output is a token that
// makes the next node come first in a backward pass.
nb::object export_level(nb::handle /*original*/, const Arguments& arguments) {
  const nb::handle node = arguments.values[0];
  const auto& part = nb::cast<const GraphPart&>(nb::handle(arguments.values[1]));
  const size_t level = part.first_result.size() - 1;
  nb::setattr(node, FINEGRAD_NAME("materialize_grads"), Py_False);
  nb::setattr(node, FINEGRAD_NAME("graph"), arguments.values[1]);
  if (level > 0) nb::setattr(node, FINEGRAD_NAME("level"), nb::int_(level));
  nb::list exported;
  for (size_t i = part.first_output[level]; i < part.first_output[level + 1]; ++i)
    exported.append(export_result(part.outputs[i]));
  static float nothing = 0;
  if (level + 2 < part.first_output.size())
    exported.append(
        export_array({reinterpret_cast<std::byte*>(&nothing), Layout().get(), DType::Float32}));
  return nb::tuple(exported);
}

// Sorts a component's outputs by level, which it renumbers without gaps. Gives their positions.
std::vector<size_t> arrange(GraphPart& part, const Component& component,
                            std::span<const Tensor> outputs) {
  std::vector<size_t> order(component.outputs.size());
  std::iota(order.begin(), order.end(), 0);
  if (order.size() > 1)
    std::ranges::stable_sort(order, {}, [&](size_t i) { return component.levels[i]; });
  int32_t last = -1;
  for (size_t& i : order) {
    if (std::exchange(last, component.levels[i]) != component.levels[i])
      part.first_output.push_back(part.outputs.size());
    i = component.outputs[i];
    part.outputs.push_back(outputs[i]);
    part.levels.push_back(static_cast<int32_t>(part.first_output.size() - 1));
  }
  part.first_output.push_back(part.outputs.size());
  return order;
}

void note_device(GraphPart& part, std::span<const nb::object> inputs) {
  const Placement* placement = current_placement();
  if (placement == nullptr) return;
  part.device = nb::borrow(placement->device());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (is_cpu(inputs[i])) part.host_inputs.push_back(i);
  }
}

nb::object make_node(nb::handle node, std::span<const nb::object> inputs) {
  std::vector<PyObject*> values;
  values.reserve(inputs.size());
  for (const nb::object& input : inputs) values.push_back(input.ptr());
  return call_with(node, {values.data(), values.size(), nullptr});
}

}  // namespace

std::vector<Result> Inheritance::live_results() const {
  std::vector<Result> live;
  for (const Remembered& result : results) {
    nb::object real = result.watchers[0]();
    if (result.value.defined() && !real.is_none() && version_of(real) == result.version)
      live.push_back({result.value, std::move(real), false, result.is_exact});
  }
  return live;
}

void attach(std::span<const Tensor> outputs, std::span<const Result> earlier,
            const std::shared_ptr<Watches>& watches, Origin origin, nb::handle parent,
            const Delivery& deliver) {
  std::vector<Tensor> earlier_values;
  for (const Result& result : earlier) earlier_values.push_back(result.value);
  for (Component& component : components(outputs, 0, earlier_values)) {
    const nb::object graph = nb::cast(GraphPart());
    auto& part = nb::cast<GraphPart&>(graph);
    part.watches = watches;
    part.parent = nb::borrow(parent);
    part.exclusive = origin == Origin::Exclusive;
    if (part.exclusive) part.history = std::move(component.history);
    part.leaves = std::move(component.leaves);
    std::erase_if(part.leaves,
                  [](const Ref<Node>& leaf) { return source_of(leaf.get()) == nullptr; });
    const std::vector<size_t> positions = arrange(part, component, outputs);

    std::vector<nb::object> inputs = {graph};
    for (const Ref<Node>& leaf : part.leaves)
      inputs.push_back(nb::borrow(source_of(leaf.get())->input()));
    if (part.leaves.empty()) inputs.push_back(nb::borrow(known.anchor));
    for (const size_t i : component.passed) {
      inputs.push_back(earlier[i].real);
      part.results.push_back(remember(earlier[i], {}));
    }
    note_device(part, std::span(inputs).subspan(1));
    for (size_t level = 0; level + 1 < part.first_output.size(); ++level) {
      part.first_result.push_back(part.results.size());
      const nb::object made = make_node(known.node, inputs);
      const std::span<PyObject* const> reals = items_of(made.ptr());
      inputs = {graph, nb::borrow(reals.back())};
      for (size_t i = part.first_output[level]; i < part.first_output[level + 1]; ++i) {
        const nb::handle output = reals[i - part.first_output[level]];
        for (Result& result : deliver(positions[i], nb::borrow(output))) {
          part.results.push_back(remember(result, output));
          inputs.push_back(std::move(result.real));
        }
      }
    }
    part.first_result.push_back(part.results.size());
  }
}

void bind_graph(nb::module_& module) {
  const nb::module_ graph = nb::module_::import_("finegrad._call.graph");
  const auto find = [&](const char* name) { return nb::getattr(graph, name).release(); };
  known = {graph.attr("make_node")(make_door(export_level)).release(),
           nb::getattr(pytorch.members, "follow_hooks").release(), find("ANCHOR")};
  nb::class_<GraphPart> part(module, "GraphPart");
  part.def("note_hooks", note_hooks)
      .def("result_count",
           [](const GraphPart& self, size_t level) {
             return self.first_result[level + 1] - self.first_result[level];
           })
      .def_prop_ro("top", [](const GraphPart& self) { return self.first_output.size() - 2; })
      .def_prop_ro("has_earlier", [](const GraphPart& self) { return self.earlier_count() > 0; });
  bind_graph_backward(module, part);
}

}  // namespace finegrad::python
