// Makes, reads and edits wirings for Python.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "finegrad/dag/levels.h"
#include "finegrad/dag/routines.h"
#include "finegrad/dag/state.h"
#include "finegrad/ops/create.h"
#include "native/call/pytorch.h"
#include "native/dag/dag.h"

namespace finegrad::python {

PyTypeObject* wiring_type = nullptr;

namespace {

using dag::Graph;

// In a body it is a constant of the trace.
nb::object to_torch(Tensor x) {
  return active != nullptr ? wrapped(std::move(x)) : export_tensor(x);
}

template <class T>
nb::object to_torch(const std::vector<T>& values) {
  return to_torch(tensor<T>(values, {std::ssize(values)}));
}

// A copy on the host.
Tensor from_torch(std::string_view op, nb::handle given) {
  if (!is_tensor(given.ptr())) {
    fail<TypeError>(op, ": expected a tensor, got ", Py_TYPE(given.ptr())->tp_name, ".");
  }
  if (!is_native(given.ptr()) &&
      !given.attr("layout").is(nb::module_::import_("torch").attr("strided"))) {
    fail<TypeError>(op, ": expected a dense tensor, got a sparse one. For a matrix of weights, ",
                    "use DagNet.from_sparse.");
  }
  nb::object host = given.attr("detach")().attr("cpu")();
  if (const Tensor* native = is_native(host.ptr()) ? peek(host.ptr()) : nullptr) return *native;
  if (!memory_of(host.ptr())) {
    host = host.attr(is_true(host.attr("is_floating_point")()) ? "double" : "long")();
  }
  host = host.attr("contiguous")();
  const std::optional<Memory> memory = memory_of(host.ptr());
  if (!memory)
    fail<TypeError>(op, ": expected a plain dense tensor, got ", nb::repr(given).c_str());
  return from_bytes(memory->data, memory->layout->sizes, memory->dtype);
}

// Nothing unless it is an integer, which a bool is not here. A huge one becomes the nearest.
std::optional<int64_t> unit_number(PyObject* object) {
  if (int64_t number = 0; PyLong_CheckExact(object) && parse_long(object, number)) return number;
  if (PyBool_Check(object)) return std::nullopt;
  const int64_t number = PyNumber_AsSsize_t(object, nullptr);
  if (PyErr_Occurred() == nullptr) return number;
  PyErr_Clear();
  return std::nullopt;
}

// Nothing unless it is two integers in an order.
std::optional<dag::Edge> edge_in(nb::handle item) {
  if (PyAnySet_Check(item.ptr())) return std::nullopt;
  const nb::object pair = nb::steal(PySequence_Fast(item.ptr(), ""));
  if (!pair) PyErr_Clear();
  if (!pair || Py_SIZE(pair.ptr()) != 2) return std::nullopt;
  const nb::object ends[] = {nb::borrow(items_of(pair.ptr())[0]),
                             nb::borrow(items_of(pair.ptr())[1])};
  const std::optional<int64_t> source = unit_number(ends[0].ptr());
  const std::optional<int64_t> target = unit_number(ends[1].ptr());
  if (!source || !target) return std::nullopt;
  return dag::Edge{*source, *target};
}

std::vector<dag::Edge> read_edges(std::string_view op, nb::handle given) {
  if (is_tensor(given.ptr())) return dag::edges_in(op, from_torch(op, given));
  // A dict's values would be taken for weights, and be lost.
  if (!nb::isinstance<nb::iterable>(given) || PyDict_Check(given.ptr())) {
    fail<TypeError>(op, ": expected a sequence or [E, 2] tensor of edges, got ",
                    Py_TYPE(given.ptr())->tp_name, ".");
  }
  std::vector<dag::Edge> edges;
  for (const nb::handle item : given) {
    const std::optional<dag::Edge> edge = edge_in(item);
    if (!edge) {
      fail<ValueError>(op, ": expected each edge to be two integers, (source, target), got ",
                       nb::str("{!a:.80}").format(item).c_str(), " at position ", edges.size(),
                       ".");
    }
    edges.push_back(*edge);
  }
  return edges;
}

// Sets a field of each of `units` from one value, or of each of `all` from a sequence.
template <class Field, class Read>
void fill(const char* what, nb::handle given, std::span<dag::Unit> units, std::span<dag::Unit> all,
          size_t ignored, Field dag::Unit::* field, const Read& read) {
  if (PyUnicode_Check(given.ptr()) || !nb::isinstance<nb::iterable>(given)) {
    const Field value = read(given);
    for (dag::Unit& unit : units) unit.*field = value;
    return;
  }
  // A dict would give its keys, and a set has no order.
  if (PyDict_Check(given.ptr()) || PyAnySet_Check(given.ptr())) {
    fail<TypeError>("DagNet: expected one ", what, ", or a sequence with one for each unit, got a ",
                    Py_TYPE(given.ptr())->tp_name, ".");
  }
  const nb::tuple values(given);
  if (values.size() != all.size()) {
    fail<ValueError>("DagNet: expected one ", what, ", or one for each of the ", all.size(),
                     " units", ignored > 0 ? ", inputs included" : "", ", got ", values.size(),
                     ".");
  }
  for (size_t i = ignored; i < all.size(); ++i) all[i].*field = read(values[i]);
}

std::string_view name_in(nb::handle given) {
  std::string_view name;
  if (nb::try_cast(given, name)) return name;
  fail<TypeError>("DagNet: expected the name of a function, such as 'tanh' or 'sum', got ",
                  nb::repr(given).c_str(), ".");
}

dag::Activation read_activation(nb::handle given) {
  return given.is_none() ? dag::Activation::Identity : dag::activation_named(name_in(given));
}

double read_response(nb::handle given) {
  double response = 0;
  if (nb::try_cast(given, response)) return response;
  fail<TypeError>("DagNet: expected a number for response, got ", nb::repr(given).c_str(), ".");
}

// One activation goes to the `hidden` units, and one of anything else to all.
void fill_units(std::span<dag::Unit> all, std::span<dag::Unit> hidden, size_t n_inputs,
                nb::handle activation, nb::handle aggregation, nb::handle response) {
  fill("activation", activation, hidden, all, n_inputs, &dag::Unit::activation, read_activation);
  fill("aggregation", aggregation, all, all, n_inputs, &dag::Unit::aggregation,
       [](nb::handle given) { return dag::aggregation_named(name_in(given)); });
  fill("response", response, all, all, n_inputs, &dag::Unit::response, read_response);
}

dag::Wiring::Namer namer_of(nb::handle labels) {
  if (labels.is_none()) return {};
  return [labels](int64_t unit) { return std::string(nb::repr(labels[unit]).c_str()); };
}

dag::Network make_wiring(int64_t n_inputs, int64_t n_outputs, nb::handle edges,
                         std::optional<int64_t> n_units, nb::handle activation,
                         nb::handle output_activation, nb::handle aggregation, nb::handle response,
                         nb::handle labels) {
  Graph graph = dag::make_graph(n_inputs, n_outputs, read_edges("DagNet", edges),
                                dag::Activation::Identity, n_units);
  const std::span<dag::Unit> all = graph.units;
  if (!labels.is_none() && nb::len(labels) != all.size()) {
    fail<ValueError>("DagNet: expected a label for each of the ", all.size(), " units, got ",
                     nb::len(labels), ".");
  }
  fill_units(all, all.subspan(n_inputs, all.size() - n_inputs - n_outputs), n_inputs, activation,
             aggregation, response);
  if (!output_activation.is_none()) {
    fill("output_activation", output_activation, all.last(n_outputs), all.last(n_outputs), 0,
         &dag::Unit::activation, read_activation);
  }
  return dag::Network(std::move(graph), namer_of(labels));
}

// The new wiring, and the origins of its edges and its units.
nb::tuple finish(dag::Edit edit) {
  return nb::make_tuple(dag::Network(std::move(edit.graph)), to_torch(edit.origins.edges),
                        to_torch(edit.origins.units));
}

nb::tuple add_units(const dag::Network& self, int64_t count, nb::handle activation,
                    nb::handle aggregation, nb::handle response) {
  dag::check_new_units(self.wiring->graph, count);
  std::vector<dag::Unit> units(count);
  fill_units(units, units, 0, activation, aggregation, response);
  return finish(dag::add_units(self.wiring->graph, units));
}

nb::dict state_of(const dag::Network& self) {
  nb::dict state;
  const NamedTensors own = dag::state_of(self.wiring->graph);
  for (const char* name : dag::kStateNames) state[name] = export_tensor(own.at(name));
  return state;
}

Graph graph_in(const nb::dict& state) {
  NamedTensors own;
  for (const char* name : dag::kStateNames) {
    if (state.contains(name)) own[name] = from_torch("load_state_dict", state[name]);
  }
  return dag::graph_in(own);
}

// `self` if the state has the same graph, so that its plans stay valid.
nb::object load(nb::handle self, const nb::dict& state) {
  const Graph& own = nb::cast<const dag::Network&>(self).wiring->graph;
  Graph loaded = graph_in(state);
  dag::check_same_ends(own, loaded);
  return loaded == own ? nb::borrow(self) : nb::cast(dag::Network(std::move(loaded)));
}

template <class F>
auto per_unit(F field) {
  return [field](const dag::Network& self) {
    nb::list values;
    for (const dag::Unit& unit : self.wiring->graph.units) values.append(field(unit));
    return nb::tuple(values);
  };
}

const char* name_of(dag::Activation kind) {
  return kernels::kActivationNames[static_cast<int>(kind)];
}
const char* name_of(dag::Aggregation kind) {
  return kernels::kAggregationNames[static_cast<int>(kind)];
}

// The fields of `finegrad._dag.levels.Levels`.
nb::tuple levels_of(const dag::Network& self, bool all_units) {
  const dag::Wiring& wiring = *self.wiring;
  const std::vector<dag::Step> steps = dag::steps_of(wiring, all_units);
  nb::list listed;
  for (const dag::Step& step : steps) {
    listed.append(nb::make_tuple(step.count, step.link_count, name_of(step.activation),
                                 name_of(step.aggregation), step.degree, step.has_gains));
  }
  const std::vector<int32_t> readers = dag::readers_within(wiring, steps);
  const int64_t n_inputs = wiring.graph.n_inputs;
  const int64_t computed = steps.back().row + steps.back().count - n_inputs;
  const auto indices = [](std::span<const int32_t> all) {
    return export_tensor(dag::index_tensor(all));
  };
  return nb::make_tuple(
      listed, indices(std::span(wiring.sources.rows).first(readers.size())),
      indices(std::span(wiring.sources.edges).first(readers.size())), indices(readers),
      indices(std::span(wiring.unit_of).subspan(n_inputs, computed)),
      indices(std::span(wiring.row_of).last(all_units ? wiring.n_units() : wiring.graph.n_outputs)),
      export_tensor(tensor(std::span(wiring.gains).subspan(n_inputs, computed), {computed, 1})));
}

}  // namespace

void bind_wiring(nb::module_& module) {
  using Self = const dag::Network&;
  const auto optional = [](const char* name) { return nb::arg(name).none(); };
  nb::class_<dag::Network> type(module, "Wiring", nb::is_weak_referenceable(), nb::is_final());
  wiring_type = as_type(type);
  type.def_static("make", make_wiring, nb::arg("n_inputs"), nb::arg("n_outputs"), optional("edges"),
                  optional("n_units"), optional("activation"), optional("output_activation"),
                  optional("aggregation"), optional("response"), optional("labels"))
      .def_prop_ro("n_inputs", [](Self self) { return self.wiring->graph.n_inputs; })
      .def_prop_ro("n_outputs", [](Self self) { return self.wiring->graph.n_outputs; })
      .def_prop_ro("n_units", [](Self self) { return self.wiring->n_units(); })
      .def_prop_ro("n_edges", [](Self self) { return self.wiring->n_edges(); })
      .def("edges", [](Self self) { return to_torch(dag::edge_tensor(self.wiring->graph.edges)); })
      .def("activations", per_unit([](const dag::Unit& unit) { return name_of(unit.activation); }))
      .def("aggregations",
           per_unit([](const dag::Unit& unit) { return name_of(unit.aggregation); }))
      .def("responses", per_unit([](const dag::Unit& unit) { return unit.response; }))
      .def("initial_spreads", [](Self self) { return to_torch(self.wiring->initial_spreads()); })
      .def("levels", levels_of)
      .def(
          "add_edges",
          [](Self self, nb::handle edges) {
            return finish(dag::add_edges(self.wiring->graph, read_edges("add_edges", edges)));
          },
          optional("edges"))
      .def(
          "remove_edges",
          [](Self self, nb::handle edges) {
            return finish(dag::remove_edges(self.wiring->graph, read_edges("remove_edges", edges)));
          },
          optional("edges"))
      .def("add_units", add_units, nb::arg("count"), optional("activation"),
           optional("aggregation"), optional("response"))
      .def("remove_units",
           [](Self self, const std::vector<int64_t>& units) {
             return finish(dag::remove_units(self.wiring->graph, units));
           })
      .def("load", load)
      .def("__deepcopy__", [](nb::handle self, nb::handle /*memo*/) { return nb::borrow(self); })
      .def("state", state_of)
      .def_static("from_state",
                  [](const nb::dict& state) { return dag::Network(graph_in(state)); });
}

}  // namespace finegrad::python
