// The forward of split passes. Its `passes` is a `finegrad.Passes`, which it calls for what is
// rare.
#include "native/split/split.h"

#include <nanobind/stl/string.h>

#include "finegrad/split/programs.h"
#include "native/call/state.h"
#include "native/replay/runner.h"
#include "native/split/saved.h"
#include "native/tensor/tally.h"

namespace finegrad::python {
namespace {

bool has_history(PyObject* value) {
  return is_real(value) && nb::getattr(value, FINEGRAD_NAME("requires_grad")).is(Py_True);
}

bool is_flat(PyObject* value) {
  if (!is_real(value)) return is_plain_value(value);
  return !is_true(own(PyObject_GenericGetDict(value, nullptr)));
}

// A pass is no part of the tape or the plan of a decorated function that runs it.
class OutsideCall {
 public:
  explicit OutsideCall(std::initializer_list<PyObject*> operands) {
    if (Call::current() == nullptr) return;
    hand_over_for("it runs a split pass", {operands.begin(), operands.size()});
    in_pytorch_.emplace();
  }

 private:
  std::optional<InPyTorch> in_pytorch_;
};

// A call with new leaves in place of the arguments that require a gradient.
struct CutCall {
  nb::object leaves;        // of all arguments, as one list
  nb::object structures;    // of the arguments; None if each is one leaf
  nb::object args, kwargs;  // for the body
  nb::object substitution;  // passes back what the body did to containers; None without any
};

// As `finegrad._split.values.cut`, which a flat call can do without.
CutCall cut(const nb::tuple& args, const nb::dict& kwargs) {
  if (!kwargs.empty() || !std::ranges::all_of(items_of(args.ptr()), is_flat)) {
    const nb::object parts = split_values().attr("cut")(args, kwargs);
    return {parts[0], parts[1], parts[2], parts[3], parts[4]};
  }
  nb::list leaves;
  for (const nb::handle value : args) {
    const bool is_cut = has_history(value.ptr());
    leaves.append(is_cut ? call_method(call_method(value, FINEGRAD_NAME("detach")),
                                       FINEGRAD_NAME("requires_grad_"))
                         : nb::borrow(value));
  }
  return {leaves, nb::none(), nb::tuple(leaves), kwargs, nb::none()};
}

nb::object call_into(Capture& capture, nb::handle runner, const Invocation& invocation) {
  const TorchGradMode recording(true);
  if (runner.is_none()) return invocation.run_plain();
  nb::object result = nb::cast<Runner&>(runner).call(invocation, &capture);
  if (capture.listing) capture.listing->stop();
  return result;
}

// The list of the result's leaves.
nb::object take_outputs(const nb::object& result, SavedCall& saved) {
  if (!is_real(result.ptr())) {
    const nb::object flat = split_values().attr("flatten")(result);
    saved.outputs = flat[1];
    saved.kinds = flat[2];
    return flat[0];
  }
  saved.outputs = nb::none();
  saved.kinds = nb::make_tuple(nb::make_tuple(result.attr(FINEGRAD_NAME("shape")),
                                              result.attr(FINEGRAD_NAME("dtype")),
                                              result.attr(FINEGRAD_NAME("device"))));
  nb::list outputs;
  outputs.append(result);
  return outputs;
}

// `names` has one for each of `sources`, of which the first `input_count` are the arguments.
Programs programs_of(Capture& capture, nb::handle outputs, nb::handle sources, nb::handle names,
                     size_t input_count) {
  const CapturedValues values(capture);
  const Tensors tensors = values.of(sources);
  std::vector<Programs::Source> named;
  size_t used_inputs = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].defined()) continue;
    named.push_back({nb::cast<std::string>(names[i]), tensors[i]});
    if (i < input_count) ++used_inputs;
  }
  return {capture.listing.value(), named, used_inputs, values.of(outputs)};
}

nb::object describe(nb::handle passes, Capture& capture, const SavedCall& saved, nb::handle outputs,
                    const CutCall& call) {
  if (saved.graph)
    return passes.attr("_describe_graph")(saved.graph, call.structures, call.args, call.kwargs);
  nb::list used;
  for (const Capture::Taken& taken : capture.imports) used.append(taken.object);
  const nb::object named =
      passes.attr("_name_sources")(call.leaves, used, call.structures, call.args, call.kwargs);
  return nb::cast(programs_of(capture, outputs, nb::object(named[0]), nb::object(named[1]),
                              nb::len(call.leaves)));
}

nb::tuple forward(nb::handle passes, const nb::tuple& args, const nb::dict& kwargs) {
  const OutsideCall outside({args.ptr(), kwargs.ptr()});
  const CutCall call = cut(args, kwargs);
  const nb::object jitted = passes.attr(FINEGRAD_NAME("_jitted"));
  const nb::object function = jitted.attr(FINEGRAD_NAME("__wrapped__"));
  const nb::object runner = jitted.attr(FINEGRAD_NAME("_finegrad_runner"));
  Capture capture;
  capture.wants_listing = passes.attr(FINEGRAD_NAME("_programs")).is_none();
  const int64_t objects = tally.objects;
  nb::object result = call_into(capture, runner, {function, call.args.ptr(), call.kwargs.ptr()});
  if (!call.substitution.is_none()) call.substitution.attr("pass_back")();

  SavedCall saved;
  saved.arguments = call.structures;
  const nb::object outputs = take_outputs(result, saved);
  if (capture.is_taken()) {
    saved.tape = std::make_unique<Tape>(capture, outputs, call.leaves);
  } else {
    saved.graph = nb::module_::import_("finegrad._split.graph").attr("Graph")(outputs, call.leaves);
  }
  if (std::ranges::any_of(items_of(outputs.ptr()), has_history))
    result = split_values().attr("without_history")(result, outputs, saved.outputs);
  const nb::list weights = saved.tape ? saved.tape->weights : nb::list(saved.graph.attr("weights"));
  nb::object known = passes.attr(FINEGRAD_NAME("_known"));
  if (!NamedWeights(known).describes(weights))
    known = passes.attr("_name_weights")(weights, call.args, call.kwargs);
  saved.set_weights(NamedWeights(known));

  if (capture.wants_listing)
    passes.attr("_programs") = describe(passes, capture, saved, outputs, call);
  if (saved.tape && saved.tape->is_fine_grained) passes.attr(FINEGRAD_NAME("_use_plans"))();
  if (capture.has_device)
    passes.attr(FINEGRAD_NAME("_suit_device"))(tally.objects - objects >= kOpsOfALoop);
  return nb::make_tuple(result, nb::cast(std::move(saved)));
}

template <Pass kPass>
nb::tuple backward(nb::handle saved, const nb::tuple& grad_out) {
  if (!nb::isinstance<SavedCall>(saved)) {
    fail<TypeError>(name_of(kPass), ": expected the `saved` of forward, got ",
                    Py_TYPE(saved.ptr())->tp_name);
  }
  const OutsideCall outside({grad_out.ptr()});
  return nb::cast<SavedCall&>(saved).run(kPass, grad_out);
}

}  // namespace

void bind_split(nb::module_& module) {
  using nb::arg;
  module.def("split_forward", forward)
      .def("split_backward", backward<Pass::Both>, arg().none(), arg())
      .def("split_backward_input", backward<Pass::Input>, arg().none(), arg())
      .def("split_backward_weight", backward<Pass::Weight>, arg().none(), arg());
  nb::class_<Programs>(module, "Programs").def("__str__", &Programs::text);
  nb::class_<SavedCall>(module, "Saved", "What one forward pass keeps for its backward.",
                        nb::is_weak_referenceable())
      .def_prop_ro("tensors", &SavedCall::tensors,
                   "What the passes to come will read, apart from the module's own tensors.")
      .def_prop_ro(
          "nbytes",
          [](const SavedCall& self) { return split_values().attr("total")(self.tensors()); })
      .def("__repr__", [](const SavedCall& self) -> nb::object {
        if (self.stage == SplitStage::Spent) return nb::str("Saved: spent");
        return split_values().attr("table")(self.tensors());
      });
}

}  // namespace finegrad::python
