#include "native/replay/lazy_recording.h"

#include "native/call/state.h"

namespace finegrad::python {
namespace {

// By address. Both keep their code objects for as long as the process lasts.
struct Recompiled {
  nb::object rewrite, native;
  std::unordered_map<PyObject*, PyObject*> originals;
  std::unordered_map<PyObject*, PyObject*> forms;  // null for code that has no other
};
Recompiled& recompiled = *new Recompiled;

PyObject* lazy_form(const nb::object& code) {
  if (const auto known = recompiled.forms.find(code.ptr()); known != recompiled.forms.end()) {
    return known->second;
  }
  const Shut hidden_from_a_census;
  const nb::object pairs = recompiled.rewrite(code, recompiled.native);
  PyObject* form = nullptr;
  for (const nb::handle pair : pairs) {
    PyObject* made = nb::object(pair[0]).release().ptr();
    recompiled.originals[made] = nb::object(pair[1]).release().ptr();
    if (form == nullptr) form = made;
  }
  return recompiled.forms[code.inc_ref().ptr()] = form;
}

// Whether it is NumPy's, or some other C code that tests a number's type and does not ask the
// number.
bool looks_at_types(const nb::object& held) {
  constexpr std::string_view kStrict[] = {"collections.deque",      "is_",   "is_not",
                                          "itertools.permutations", "ldexp", "type"};
  PyObject* object = held.ptr();
  std::string_view name = (PyType_Check(object) ? as_type(object) : Py_TYPE(object))->tp_name;
  std::string_view home = name;
  if (PyModule_Check(object)) {
    home = text_of(PyDict_GetItemString(PyModule_GetDict(object), "__name__"));
  } else if (PyCFunction_Check(object)) {
    const auto* function = reinterpret_cast<PyCFunctionObject*>(object);
    name = function->m_ml->ml_name;
    home = text_of(function->m_module);
  } else if (PyFunction_Check(object)) {
    home = text_of(PyFunction_GET_MODULE(object));
  }
  return home.substr(0, home.find('.')) == "numpy" || std::ranges::count(kStrict, name) != 0;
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

void load_recompiler(nb::handle native) {
  recompiled.rewrite = nb::module_::import_("finegrad._jit.recompile").attr("with_lazy_numbers");
  recompiled.native = nb::borrow(native);
}

LazyRecording::LazyRecording(bool wanted, const Census& census, const StateGuard& guard,
                             const Bindings& bindings) {
  if (!wanted || std::ranges::any_of(guard.kept(), looks_at_types) ||
      std::ranges::any_of(bindings, looks_at_types)) {
    return;
  }
  numbers_.emplace();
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
