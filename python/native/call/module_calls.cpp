#include "native/call/module_calls.h"

#include "native/call/fallback.h"
#include "native/call/state.h"

namespace finegrad::python {
namespace {

// These last as long as the process.
struct Known {
  nb::handle global_hooks, module_call_impl, module_getattr;
  getattrofunc module_lookup = nullptr;
};
Known known;

std::vector<nb::object>& swapped_types = *new std::vector<nb::object>;

// `Module.__getattr__` without the exception that precedes it. What this does not find at once is
// left to the original.
PyObject* module_attribute(PyObject* self, PyObject* name) {
  if (active != nullptr && _PyType_Lookup(Py_TYPE(self), name) == nullptr) {
    const nb::object attributes = nb::steal(PyObject_GenericGetDict(self, nullptr));
    if (!attributes) return nullptr;
    if (PyObject* found = PyDict_GetItem(attributes.ptr(), name)) return Py_NewRef(found);
    for (const nb::handle kind :
         {FINEGRAD_NAME("_parameters"), FINEGRAD_NAME("_buffers"), FINEGRAD_NAME("_modules")}) {
      PyObject* members = PyDict_GetItem(attributes.ptr(), kind.ptr());
      if (members == nullptr || !PyDict_CheckExact(members)) break;
      if (PyObject* found = PyDict_GetItem(members, name)) return Py_NewRef(found);
    }
  }
  return known.module_lookup(self, name);
}

void swap_module_lookup(PyTypeObject* type) {
  const auto inherits = [&](nb::handle name, PyObject* expected) {
    return _PyType_Lookup(type, name.ptr()) == expected;
  };
  const nb::handle generic = FINEGRAD_NAME("__getattribute__");
  if (type->tp_getattro != known.module_lookup ||
      !inherits(FINEGRAD_NAME("__getattr__"), known.module_getattr.ptr()) ||
      !inherits(generic, _PyType_Lookup(&PyBaseObject_Type, generic.ptr()))) {
    return;
  }
  swapped_types.push_back(nb::borrow(reinterpret_cast<PyObject*>(type)));
  type->tp_getattro = module_attribute;
}

// The first two kinds are hooks on the backward pass.
bool has_hooks(nb::handle module, size_t first, size_t last) {
  const nb::handle kinds[] = {FINEGRAD_NAME("_backward_hooks"),
                              FINEGRAD_NAME("_backward_pre_hooks"), FINEGRAD_NAME("_forward_hooks"),
                              FINEGRAD_NAME("_forward_pre_hooks")};
  for (size_t i = first; i < last; ++i) {
    if (is_true(items_of(known.global_hooks.ptr())[i]) || is_true(nb::getattr(module, kinds[i]))) {
      return true;
    }
  }
  return false;
}

}  // namespace

void load_module_calls() {
  const nb::object module = pytorch.module.attr("Module");
  known = {nb::getattr(pytorch.module, "GLOBAL_MODULE_HOOKS").release(),
           nb::getattr(module, "_call_impl").release(),
           nb::getattr(module, "__getattr__").release(), as_type(module)->tp_getattro};
}

nb::object call_module(nb::handle original, const Arguments& arguments) {
  if (active == nullptr || arguments.count == 0) return call_with(original, arguments);
  PyObject* module = arguments.values[0];
  swap_module_lookup(Py_TYPE(module));
  if (has_hooks(module, 0, 2)) {
    return run_in_pytorch(original, arguments, "a module has a backward hook");
  }
  if (!nb::getattr(module, FINEGRAD_NAME("_compiled_call_impl")).is_none()) {
    return run_in_pytorch(original, arguments, "a module is compiled");
  }
  if (has_hooks(module, 2, 4) ||
      _PyType_Lookup(Py_TYPE(module), FINEGRAD_NAME("_call_impl").ptr()) !=
          known.module_call_impl.ptr()) {
    return call_with(original, arguments);
  }
  return call_with(nb::getattr(module, FINEGRAD_NAME("forward")), without_first(arguments));
}

void restore_module_lookups() {
  for (const nb::object& type : std::exchange(swapped_types, {})) {
    getattrofunc& lookup = as_type(type)->tp_getattro;
    if (lookup == module_attribute) lookup = known.module_lookup;
  }
}

}  // namespace finegrad::python
