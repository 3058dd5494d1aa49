// Binds the arguments of `apply`, and runs `forward`.
#include "native/call/custom_function.h"

#include "finegrad/tensor/pool_vector.h"
#include "native/call/custom_node.h"
#include "native/call/fallback.h"
#include "native/call/regions.h"
#include "native/call/state.h"

namespace finegrad::python {
namespace {

// From `finegrad._call.functions`, for as long as the process lasts.
struct Known {
  nb::handle default_setup, pytorch_only;
};
Known known;

bool needs_gradient(PyObject* object) {
  if (const Tensor* value = tensor_of(object)) return value->requires_grad();
  return is_tensor(object) && is_true(nb::handle(object).attr(FINEGRAD_NAME("requires_grad")));
}

bool is_unheld(PyObject* object) { return is_tensor(object) && tensor_of(object) == nullptr; }

nb::object call_forward(nb::handle type, nb::handle context, const Arguments& arguments) {
  const nb::object forward = type.attr(FINEGRAD_NAME("forward"));
  const nb::object setup = type.attr(FINEGRAD_NAME("setup_context"));
  if (setup.is(known.default_setup)) {
    PoolVector<PyObject*> values(arguments.values, arguments.values + arguments.count);
    values[0] = context.ptr();
    return call_with(forward, {values.data(), values.size(), nullptr});
  }
  nb::object result = call_with(forward, without_first(arguments));
  setup(context, positional_of(without_first(arguments)), result);
  return result;
}

nb::object run_forward(nb::handle type, nb::handle context, const Arguments& arguments) {
  const NoGrad no_grad;
  // Only the doors bring PyTorch's own ops under finegrad's mode.
  std::optional<TorchGradMode> on_other_thread;
  if (active == nullptr) on_other_thread.emplace(false);
  const std::shared_ptr<RegionRunner> region = find_region(type, Regions::Kind::Forward);
  if (!region) return call_forward(type, context, arguments);
  // What it leaves on the context is part of its result.
  const auto attributes = [&] { return own(PyObject_GenericGetDict(context.ptr(), nullptr)); };
  const nb::object both = region->run(positional_of(arguments), [&] {
    const nb::object result = call_forward(type, context, arguments);
    return nb::make_tuple(result, attributes());
  });
  if (PyDict_Update(attributes().ptr(), items_of(both.ptr())[1]) != 0) throw nb::python_error();
  return both[0];
}

bool needs_pytorch(const Arguments& arguments) {
  const nb::handle type = arguments.values[0];
  return arguments.keywords != nullptr ||
         contains(items_of(known.pytorch_only.ptr()), type.ptr()) ||
         is_true(nb::getattr(type, FINEGRAD_NAME("boxed_grads_call"), Py_False)) ||
         std::ranges::any_of(all_of(without_first(arguments)), is_unheld);
}

// The arguments, then the defaults that `forward` has for the rest. PyTorch finds those by
// `inspect`, which no guard can follow. Null unless all parameters and arguments are positional.
nb::object with_defaults(const Arguments& arguments) {
  const nb::object forward = nb::getattr(arguments.values[0], FINEGRAD_NAME("forward"));
  if (arguments.keywords != nullptr || !PyFunction_Check(forward.ptr()) ||
      nb::hasattr(forward, FINEGRAD_NAME("__wrapped__")))
    return {};
  const auto* code = reinterpret_cast<PyCodeObject*>(PyFunction_GET_CODE(forward.ptr()));
  PyObject* defaults = PyFunction_GET_DEFAULTS(forward.ptr());
  const Py_ssize_t spare = defaults == nullptr ? 0 : Py_SIZE(defaults);
  const Py_ssize_t missing = code->co_argcount - static_cast<Py_ssize_t>(arguments.count - 1);
  if (code->co_kwonlyargcount != 0 || missing > spare) return {};
  const nb::object given = positional_of(arguments);
  return missing <= 0 ? given : given + own(PyTuple_GetSlice(defaults, spare - missing, spare));
}

bool names_gradient_dtypes(nb::handle context) {
  return !nb::getattr(context, FINEGRAD_NAME("output_grad_dtypes")).is_none();
}

nb::object apply_bound_function(nb::handle original, const Arguments& arguments) {
  if (needs_pytorch(arguments)) {
    return run_in_pytorch(original, arguments, "a custom Function ran in PyTorch");
  }
  const nb::handle type = arguments.values[0];
  const Objects inputs = all_of(without_first(arguments));
  const nb::object needs = own(PyTuple_New(std::ssize(inputs)));
  bool is_recorded = false;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const bool needed = needs_gradient(inputs[i]);
    PyTuple_SET_ITEM(needs.ptr(), i, Py_NewRef(needed ? Py_True : Py_False));
    is_recorded |= needed && modes.grad_enabled;
  }
  const nb::object context = new_context();
  nb::setattr(context, FINEGRAD_NAME("needs_input_grad"), needs);
  const nb::object result = run_forward(type, context, arguments);
  PyObject* returned = result.ptr();
  if (is_recorded && (std::ranges::any_of(spread(returned), is_unheld) ||
                      std::ranges::any_of(inputs, is_unheld) || names_gradient_dtypes(context))) {
    const nb::object attributes = own(PyObject_GenericGetDict(context.ptr(), nullptr));
    const nb::object rest = nb::make_tuple(positional_of(arguments), attributes, result);
    return run_in_pytorch(nb::getattr(pytorch.functions, "record_function"),
                          {items_of(rest.ptr()).data(), 3, nullptr},
                          "a custom Function has a result or a gradient that finegrad cannot hold");
  }
  return record_custom_call(type, context, inputs, returned, is_recorded);
}

}  // namespace

void load_custom_functions() {
  const auto find = [](const char* name) { return nb::getattr(pytorch.functions, name).release(); };
  known = {find("DEFAULT_SETUP"), find("PYTORCH_ONLY_FUNCTIONS")};
  load_custom_nodes();
}

nb::object apply_function(nb::handle original, const Arguments& arguments) {
  if (active == nullptr && !has_native(arguments)) return call_with(original, arguments);
  const auto apply = [&](const Arguments& all) { return apply_bound_function(original, all); };
  if (nb::getattr(arguments.values[0], FINEGRAD_NAME("setup_context")).is(known.default_setup))
    return apply(arguments);
  if (const nb::object all = with_defaults(arguments))
    return with_arguments(all.ptr(), nullptr, apply);
  const nb::object bound = call_with(nb::getattr(pytorch.functions, "bind_arguments"), arguments);
  return with_arguments(items_of(bound.ptr())[0], items_of(bound.ptr())[1], apply);
}

}  // namespace finegrad::python
