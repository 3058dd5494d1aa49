#include "native/call/module_calls.h"

#include "native/call/fallback.h"
#include "native/call/state.h"

namespace finegrad::python {

constinit thread_local const RunningModule* running_modules = nullptr;

namespace {

struct InModule : RunningModule {
  explicit InModule(PyObject* called)
      : RunningModule{called, std::exchange(running_modules, this)} {}
  InModule(const InModule&) = delete;
  InModule& operator=(const InModule&) = delete;
  ~InModule() { running_modules = outer; }
};

// These last as long as the process.
struct Known {
  nb::handle module_type, global_hooks, module_call_impl, module_getattr;
  getattrofunc module_lookup = nullptr;
  nb::handle member_kinds[3];
  nb::handle hook_kinds[4];  // the first two are on the backward pass
};
Known known;

std::vector<nb::object>& swapped_types = *new std::vector<nb::object>;

// Null if there is none. `name` is a plain string, so the search cannot fail.
PyObject* entry(nb::handle dict, nb::handle name) {
  return PyDict_GetItemWithError(dict.ptr(), name.ptr());
}

// `Module.__getattr__` without the exception that precedes it. What this does not find at once is
// left to the original.
PyObject* module_attribute(PyObject* self, PyObject* name) {
  if (active != nullptr && PyUnicode_CheckExact(name) &&
      _PyType_Lookup(Py_TYPE(self), name) == nullptr) {
    const nb::object attributes = nb::steal(PyObject_GenericGetDict(self, nullptr));
    if (!attributes) return nullptr;
    if (PyObject* found = entry(attributes, name)) return Py_NewRef(found);
    for (const nb::handle kind : known.member_kinds) {
      PyObject* members = entry(attributes, kind);
      if (members == nullptr || !PyDict_CheckExact(members)) break;
      if (PyDict_GET_SIZE(members) == 0) continue;
      if (PyObject* found = entry(members, name)) return Py_NewRef(found);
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

bool has_hooks(nb::handle module, size_t first, size_t last) {
  for (size_t i = first; i < last; ++i) {
    if (is_true(items_of(known.global_hooks.ptr())[i]) ||
        is_true(nb::getattr(module, known.hook_kinds[i]))) {
      return true;
    }
  }
  return false;
}

// The class's `forward`, if calling that is plainly all that calling `module` does; else null.
PyObject* plain_forward(PyObject* module) {
  PyTypeObject* type = Py_TYPE(module);
  if (type->tp_getattro != module_attribute) return nullptr;
  const nb::object attributes = own(PyObject_GenericGetDict(module, nullptr));
  const auto is_empty = [](PyObject* hooks) {
    return hooks != nullptr && PyDict_Check(hooks) && PyDict_GET_SIZE(hooks) == 0;
  };
  for (size_t i = 0; i < std::size(known.hook_kinds); ++i) {
    if (!is_empty(PyTuple_GET_ITEM(known.global_hooks.ptr(), i)) ||
        !is_empty(entry(attributes, known.hook_kinds[i]))) {
      return nullptr;
    }
  }
  const auto inherited = [&](nb::handle name) {
    return entry(attributes, name) == nullptr ? _PyType_Lookup(type, name.ptr()) : nullptr;
  };
  if (inherited(FINEGRAD_NAME("_compiled_call_impl")) != Py_None ||
      _PyType_Lookup(type, FINEGRAD_NAME("_call_impl").ptr()) != known.module_call_impl.ptr()) {
    return nullptr;
  }
  PyObject* forward = inherited(FINEGRAD_NAME("forward"));
  return forward != nullptr && PyFunction_Check(forward) ? forward : nullptr;
}

// Whether `Module.__setattr__` would register nothing, and pass the store on to `object`.
bool is_plain_store(PyObject* module, PyObject* name, PyObject* value) {
  const bool is_plain_value =
      is_native(value)
          ? as_native(value)->real == nullptr && as_native(value)->dict == nullptr
          : value == Py_None || PyTuple_CheckExact(value) || PyList_CheckExact(value) ||
                PyLong_CheckExact(value) || PyFloat_CheckExact(value);
  if (!is_plain_value || !PyUnicode_CheckExact(name) ||
      Py_TYPE(module)->tp_getattro != module_attribute ||
      !known.module_type.is(items_of(Py_TYPE(module)->tp_mro).last(2)[0])) {
    return false;
  }
  const nb::object attributes = own(PyObject_GenericGetDict(module, nullptr));
  return std::ranges::all_of(known.member_kinds, [&](nb::handle kind) {
    PyObject* members = entry(attributes, kind);
    return members != nullptr && PyDict_CheckExact(members) && entry(members, name) == nullptr;
  });
}

}  // namespace

void load_module_calls() {
  const nb::object module = pytorch.module.attr("Module");
  known = {nb::getattr(pytorch.module, "Module").release(),
           nb::getattr(pytorch.doors, "GLOBAL_MODULE_HOOKS").release(),
           nb::getattr(module, "_call_impl").release(),
           nb::getattr(module, "__getattr__").release(),
           as_type(module)->tp_getattro,
           {FINEGRAD_NAME("_parameters"), FINEGRAD_NAME("_buffers"), FINEGRAD_NAME("_modules")},
           {FINEGRAD_NAME("_backward_hooks"), FINEGRAD_NAME("_backward_pre_hooks"),
            FINEGRAD_NAME("_forward_hooks"), FINEGRAD_NAME("_forward_pre_hooks")}};
}

nb::object call_module(nb::handle original, const Arguments& arguments) {
  if (active == nullptr || arguments.count == 0) return call_with(original, arguments);
  PyObject* module = arguments.values[0];
  const InModule running(module);
  if (PyObject* forward = plain_forward(module)) return call_with(nb::borrow(forward), arguments);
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

nb::object set_module_attribute(nb::handle original, const Arguments& arguments) {
  // A census must see the original run, so that a plan guards it.
  const bool is_plain =
      active != nullptr && arguments.count == 3 && arguments.keywords == nullptr &&
      PyThreadState_Get()->c_tracefunc == nullptr &&
      is_plain_store(arguments.values[0], arguments.values[1], arguments.values[2]);
  if (!is_plain) return call_with(original, arguments);
  if (PyObject_GenericSetAttr(arguments.values[0], arguments.values[1], arguments.values[2]) != 0) {
    throw nb::python_error();
  }
  return nb::none();
}

void restore_module_lookups() {
  for (const nb::object& type : std::exchange(swapped_types, {})) {
    getattrofunc& lookup = as_type(type)->tp_getattro;
    if (lookup == module_attribute) lookup = known.module_lookup;
  }
}

}  // namespace finegrad::python
