#include "native/call/constructors.h"

#include <unordered_map>

#include "native/call/fallback.h"
#include "native/call/state.h"

namespace finegrad::python {
namespace {

auto& originals = *new std::unordered_map<PyTypeObject*, newfunc>;  // outlives the interpreter
nb::handle legacy_dtypes;

nb::object construct_in_pytorch(PyTypeObject* type, const Arguments& arguments) {
  return run_in_pytorch(reinterpret_cast<PyObject*>(type), arguments,
                        std::string(type->tp_name) + " was called in a form that only PyTorch has");
}

nb::object construct_variable(PyTypeObject* type, const Arguments& arguments) {
  PyObject* data = argument(arguments, 0, "data");
  PyObject* requires_grad = argument(arguments, 1, "requires_grad");
  if (data == nullptr || !is_tensor(data) || all_of(arguments).size() > (requires_grad ? 2 : 1)) {
    return construct_in_pytorch(type, arguments);
  }
  const nb::object alias = call_method(data, FINEGRAD_NAME("detach"));
  return alias.attr(FINEGRAD_NAME("requires_grad_"))(
      nb::handle(requires_grad ? requires_grad : Py_False));
}

// What a legacy constructor makes of one list of values, or of sizes; null for its other forms.
nb::object from_list_or_sizes(const Arguments& arguments, nb::handle dtype) {
  static const nb::handle tensor = nb::getattr(pytorch.module, "tensor").release();
  static const nb::handle zeros = nb::getattr(pytorch.module, "zeros").release();
  static const nb::handle names = nb::make_tuple("dtype").release();
  if (arguments.count == 0 || arguments.keywords != nullptr) return {};
  const auto run = [&](nb::handle make, PyObject* first) {
    PyObject* const values[] = {first, dtype.ptr()};
    return route(make.ptr(), {values, 1, names.ptr()});
  };
  PyObject* first = arguments.values[0];
  if (arguments.count == 1 && (PyList_CheckExact(first) || PyTuple_CheckExact(first))) {
    return run(tensor, first);
  }
  const auto is_size = [](PyObject* value) { return PyLong_CheckExact(value); };
  if (!std::ranges::all_of(all_of(arguments), is_size)) return {};
  return run(zeros, positional_of(arguments).ptr());
}

nb::object construct_legacy(PyTypeObject* type, const Arguments& arguments) {
  const nb::object dtype = legacy_dtypes[nb::handle(reinterpret_cast<PyObject*>(type))];
  nb::object made = from_list_or_sizes(arguments, dtype);
  return made ? made : construct_in_pytorch(type, arguments);
}

template <nb::object (*kConstruct)(PyTypeObject*, const Arguments&)>
PyObject* construct(PyTypeObject* type, PyObject* args, PyObject* kwargs) {
  PyTypeObject* known = type;
  while (!originals.contains(known)) known = known->tp_base;
  const bool is_ours = active != nullptr || (Py_SIZE(args) > 0 && is_native(items_of(args)[0]));
  if (!is_ours || known != type) return originals[known](type, args, kwargs);
  return guarded([&] {
    return with_arguments(args, kwargs,
                          [&](const Arguments& all) { return kConstruct(type, all); });
  });
}

// `Tensor(...)`, and the same for a subclass.
PyObject* call_tensor_type(PyObject* type, PyObject* args, PyObject* kwargs) {
  const auto run = [&](const Arguments& arguments) {
    if (active != nullptr && pytorch.tensor_type.is(type)) {
      nb::object made = from_list_or_sizes(arguments, nb::steal(to_python(modes.default_float)));
      if (made) return made;
    }
    if (has_native(arguments)) return construct_in_pytorch(as_type(type), arguments);
    return own(PyType_Type.tp_call(type, args, kwargs));
  };
  return guarded([&] { return with_arguments(args, kwargs, run); });
}

}  // namespace

void add_constructor_swaps(std::vector<PointerSwap>& swaps) {
  const auto add = [&](nb::handle type, newfunc replacement) {
    originals[as_type(type)] = as_type(type)->tp_new;
    swaps.push_back(pointer_swap(as_type(type)->tp_new, replacement));
  };
  legacy_dtypes = nb::getattr(pytorch.module, "LEGACY_DTYPES").release();
  for (const nb::handle type : legacy_dtypes) add(type, construct<construct_legacy>);
  add(nb::getattr(pytorch.module, "Variable"), construct<construct_variable>);
  swaps.push_back(pointer_swap(Py_TYPE(pytorch.tensor_type.ptr())->tp_call, call_tensor_type));
}

}  // namespace finegrad::python
