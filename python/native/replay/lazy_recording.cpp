#include "native/replay/lazy_recording.h"

#include "native/call/state.h"

namespace finegrad::python {
namespace {

// By address. Both keep their code objects for as long as the process lasts.
struct Recompiled {
  std::unordered_map<PyObject*, PyObject*> originals;
  std::unordered_map<PyObject*, PyObject*> forms;  // null for code that has no other
};
Recompiled& recompiled = *new Recompiled;

PyObject* lazy_form(const nb::object& code) {
  if (const auto known = recompiled.forms.find(code.ptr()); known != recompiled.forms.end()) {
    return known->second;
  }
  const Shut hidden_from_a_census;
  const nb::object pairs =
      nb::module_::import_("finegrad._recompile").attr("with_lazy_numbers")(code);
  PyObject* form = nullptr;
  for (const nb::handle pair : pairs) {
    PyObject* made = nb::object(pair[0]).release().ptr();
    recompiled.originals[made] = nb::object(pair[1]).release().ptr();
    if (form == nullptr) form = made;
  }
  return recompiled.forms[code.inc_ref().ptr()] = form;
}

bool is_from_numpy(PyObject* object) {
  std::string_view name = (PyType_Check(object) ? as_type(object) : Py_TYPE(object))->tp_name;
  if (PyModule_Check(object)) {
    name = text_of(PyDict_GetItemString(PyModule_GetDict(object), "__name__"));
  } else if (PyCFunction_Check(object)) {
    name = text_of(reinterpret_cast<PyCFunctionObject*>(object)->m_module);
  } else if (PyFunction_Check(object)) {
    name = text_of(PyFunction_GET_MODULE(object));
  }
  return name.substr(0, name.find('.')) == "numpy";
}

}  // namespace

PyObject* original_code(PyObject* object) {
  if (!PyCode_Check(object)) return object;
  const auto found = recompiled.originals.find(object);
  return found == recompiled.originals.end() ? object : found->second;
}

bool LazyRecording::could_help(const Census& census) {
  return std::ranges::any_of(census.codes(), [](const auto& entry) {
    const Census::Code& code = entry.second;
    const auto reads = [](PyObject* name) {
      return text_of(name) == "item" || text_of(name) == "tolist";
    };
    return code.author == Author::User &&
           (std::ranges::any_of(items_of(code.get()->co_names), reads) ||
            lazy_form(code.object) != nullptr);
  });
}

bool LazyRecording::is_safe(const StateGuard& guard, const Bindings& bindings) {
  const auto looks_at_types = [](const nb::object& object) {
    return as_type(object) == &PyType_Type || is_from_numpy(object.ptr());
  };
  return std::ranges::none_of(guard.kept(), looks_at_types) &&
         std::ranges::none_of(bindings, looks_at_types);
}

LazyRecording::LazyRecording(const Census& census, const Bindings& bindings) {
  std::vector<std::pair<nb::object, PyObject*>> swaps;
  for (const nb::object& object : bindings) {
    if (!PyFunction_Check(object.ptr())) continue;
    const auto ran = census.codes().find(PyFunction_GET_CODE(object.ptr()));
    if (ran == census.codes().end() || ran->second.author != Author::User) continue;
    if (PyObject* form = lazy_form(ran->second.object)) swaps.emplace_back(object, form);
  }
  for (const auto& [function, form] : swaps) {
    nb::setattr(functions_.emplace_back(function), "__code__", form);
  }
}

void LazyRecording::restore_functions() {
  const nb::error_scope pending;
  for (const nb::object& function : std::exchange(functions_, {})) {
    PyObject* original = original_code(PyFunction_GET_CODE(function.ptr()));
    if (PyObject_SetAttrString(function.ptr(), "__code__", original) != 0) {
      PyErr_WriteUnraisable(function.ptr());
    }
  }
}

}  // namespace finegrad::python
