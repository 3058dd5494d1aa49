// Walks functions, classes and modules.
#include "native/replay/lazy_recording.h"
#include "native/replay/walker.h"

namespace finegrad::python {
namespace {

PyCodeObject* as_code(PyObject* code) { return reinterpret_cast<PyCodeObject*>(code); }

// Whether a class written in Python gives `type` the attribute.
bool is_from_python(PyTypeObject* type, PyObject* name) {
  for (const nb::handle base : nb::borrow<nb::tuple>(type->tp_mro)) {
    if (is_python_class(as_type(base)) && PyDict_GetItem(as_type(base)->tp_dict, name) != nullptr) {
      return true;
    }
  }
  return false;
}

// Whether the interpreter may use this entry of a class without any line naming it.
bool is_special_method(std::string_view name, PyObject* value) {
  return is_dunder(name) && Py_TYPE(value) != &PyGetSetDescr_Type &&
         (PyCallable_Check(value) != 0 || Py_TYPE(value)->tp_descr_get != nullptr ||
          value == Py_None);
}

}  // namespace

// A library's plain functions exist once, whereas the user's are often made anew for each call.
bool Walker::is_pinned_function(PyObject* function) {
  return PyFunction_GET_CLOSURE(function) == nullptr &&
         author_of(as_code(PyFunction_GET_CODE(function))) != Author::User;
}

void Walker::follow_used_members(const Item& item, PyTypeObject* type,
                                 std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (names_.is_used(name)) follow_member(item, type, name, Style::Attribute);
  }
}

// Of a function that did not run, only the code matters: with other code the call might differ.
void Walker::open_function(const Item& item) {
  if (known().autograd_grad.is(item.object)) learn(names_.takes_gradients);
  if (known().shallow_copy.is(item.object)) {
    learn(names_.copies);
    learn(names_.dynamic);
  }
  PyObject* code = original_code(PyFunction_GET_CODE(item.object));
  const auto scope = names_.scopes.find(code);
  const bool is_pinned = item.holder.pinned != nullptr;
  if (!is_pinned) {
    follow_member(item, &PyFunction_Type, "__code__", Style::Hidden);
    follow_used_members(item, &PyFunction_Type,
                        {"__name__", "__qualname__", "__module__", "__doc__", "__annotations__"});
  }
  if (scope == names_.scopes.end()) return;

  const auto namespace_at = [&](const char* name) {
    if (!is_pinned) return bind(read_member(item, &PyFunction_Type, name).ptr());
    const nb::object dict = nb::getattr(item.object, name);
    return Item{dict.ptr(), builder_.pin(dict.ptr()), item.from};
  };
  const Item globals = namespace_at("__globals__");
  open_scopes(item, code, globals, namespace_at("__builtins__"));
  if (is_pinned) return;
  open_closure(item, code);
  if (scope->second.author == Author::User) {
    follow_member(item, &PyFunction_Type, "__defaults__", Style::Attribute);
    follow_member(item, &PyFunction_Type, "__kwdefaults__", Style::Attribute);
  }
}

// The functions that `code` defines share its globals.
void Walker::open_scopes(const Item& function, PyObject* code, const Item& globals,
                         const Item& builtins) {
  for (const nb::handle constant : nb::borrow<nb::tuple>(as_code(code)->co_consts)) {
    if (PyCode_Check(constant.ptr())) open_scopes(function, constant.ptr(), globals, builtins);
  }
  const auto entry = names_.scopes.find(code);
  if (entry == names_.scopes.end()) return;
  const Vocabulary::Scope& scope = entry->second;
  survey_.reached_code.insert(code);
  for (const nb::object& name : scope.globals) {
    const Probe probe = {
        .read = Read::Entry, .style = Style::Variable, .key = name.ptr(), .name = name.ptr()};
    const bool is_global = PyDict_GetItem(globals.object, name.ptr()) != nullptr;
    if (scope.author != Author::User) {
      if (is_global) follow(globals, probe, Care::Identity);
    } else if (entries_.emplace(globals.object, name.ptr()).second) {
      follow(globals, probe);
      if (!is_global) follow(builtins, probe);
    }
  }
  open_imports(function, scope);
}

void Walker::open_closure(const Item& item, PyObject* code) {
  if (PyFunction_GET_CLOSURE(item.object) == nullptr) return;
  const Item closure = bind(read_member(item, &PyFunction_Type, "__closure__").ptr());
  const nb::tuple variables(nb::getattr(code, "co_freevars"));
  const std::vector<nb::object> cells =
      builder_.open({.read = Read::Items, .holder = closure.holder, .from = closure.from});
  std::vector<std::pair<Item, PyObject*>> used;
  for (size_t i = 0; i < cells.size(); ++i) {
    PyObject* name = PyTuple_GET_ITEM(variables.ptr(), i);
    if (names_.variables.contains(text_of(name))) {
      used.emplace_back(bind(cells[i].ptr()), name);
    } else {
      builder_.ignore();
    }
  }
  PyObject* contents = _PyType_Lookup(&PyCell_Type, nb::str("cell_contents").ptr());
  for (const auto& [cell, name] : used) {
    follow(cell,
           {.read = Read::Descriptor, .style = Style::Variable, .key = contents, .name = name});
  }
}

// `import a.b` gives the module `a`, and `from a.b import c` reads the module `a.b`.
void Walker::open_imports(const Item& function, const Vocabulary::Scope& scope) {
  for (const nb::object& full_name : scope.imports) {
    PyObject* modules = PyImport_GetModuleDict();
    const nb::object package = full_name.attr("partition")(".")[0];
    for (const nb::object& name : {full_name, package}) {
      if (PyDict_GetItem(modules, name.ptr()) == nullptr) {
        refuse(function.from,
               "fails to import `" + std::string(text_of(name.ptr())) + '`' +
                   names_.where(text_of(full_name.ptr())),
               "Import outside the decorated function.");
      }
      follow(
          {modules, builder_.pin(modules), function.from},
          {.read = Read::Entry, .style = Style::Variable, .key = name.ptr(), .name = name.ptr()});
    }
  }
}

// A method written in C is as safe as using its name on its object would be.
void Walker::open_c_callable(const Item& item) {
  const nb::handle callable = item.object;
  if (is_pure_wrapper(item.object)) return;
  const nb::object name = nb::getattr(callable, "__name__", nb::none());
  const std::string text(text_of(name.ptr()));
  const std::string what = "is the C function `" + text + '`';
  const bool is_function = PyCFunction_Check(item.object);
  PyObject* self = is_function ? PyCFunction_GET_SELF(item.object) : nullptr;
  if (is_function && (self == nullptr || PyModule_Check(self))) {
    obey(judge_c_function(item.object), item, what);
    return;
  }
  obey(judge_attribute(text, Author::User), item, what);
  if (!text.empty()) add_name(name.ptr());
  if (is_function) {
    follow_member(item, &PyCFunction_Type, "__self__", Style::Hidden);
  } else if (const nb::object owner = nb::getattr(callable, "__objclass__", nb::none());
             !owner.is_none()) {
    obey(judge_c_type(c_base(as_type(owner))), item, what);
  }
}

// The body can make instances of a class that it names, so the C part of those must be listed.
void Walker::open_class(const Item& item) {
  PyTypeObject* type = as_type(item.object);
  if (item.way == Way::Whole) {
    PyTypeObject* base = c_base(type);
    obey(judge_c_type(base), item, std::string("is the type `") + base->tp_name + '`');
  }
  if (is_python_class(type)) slots_of(type, item.from);
}

// Guards the attributes of a class written in Python, of its bases and of its metaclass.
const Walker::Slots& Walker::slots_of(PyTypeObject* type, Position from) {
  const auto [entry, is_new] = slots_.try_emplace(type);
  Slots& slots = entry->second;
  if (!is_new) return slots;
  PyObject* object = nb::handle(type).ptr();
  const Item item = {object, builder_.pin(object), from};
  if (PyType_IsSubtype(type, known().function) != 0)
    survey_.functions.push_back(nb::borrow(object));

  if (is_library_class(type)) {
    open_library_class(item);
  } else {
    open_user_class(item);
  }
  for (const auto [name, value] : nb::borrow<nb::dict>(type->tp_dict)) {
    const std::string_view text = text_of(name.ptr());
    if (Py_TYPE(value.ptr()) == &PyMemberDescr_Type && is_data_name(text) &&
        (names_.dynamic || names_.is_named(text))) {
      slots.emplace_back(name.ptr(), value.ptr());
    }
  }
  for (const nb::handle base : nb::borrow<nb::tuple>(type->tp_bases)) {
    if (!is_python_class(as_type(base))) continue;
    const Slots& inherited = slots_of(as_type(base), from);
    slots.insert(slots.end(), inherited.begin(), inherited.end());
  }
  if (is_python_class(Py_TYPE(type))) slots_of(Py_TYPE(type), from);
  return slots;
}

// Guards the attributes that have a name, inherited ones too, and the special methods that ran.
void Walker::open_library_class(const Item& item) {
  PyTypeObject* type = as_type(item.object);
  const auto look_up = [&](PyObject* name, Care care) {
    follow(item, {.read = Read::Lookup, .style = Style::Attribute, .key = name, .name = name},
           care);
  };
  for (const auto& [text, attribute] : names_.attributes) {
    PyObject* name = attribute.name.ptr();
    if (_PyType_Lookup(type, name) == nullptr) continue;
    const bool is_used = attribute.by_user && !is_dunder(text) && is_from_python(type, name);
    look_up(name, is_used ? Care::Full : Care::Identity);
  }
  for (const auto [name, value] : nb::borrow<nb::dict>(type->tp_dict)) {
    if (PyFunction_Check(value.ptr()) && names_.scopes.contains(PyFunction_GET_CODE(value.ptr())) &&
        !names_.is_named(text_of(name.ptr()))) {
      look_up(name.ptr(), Care::Identity);
    }
  }
}

// All keys of a user's class are guarded, so that a new method or property is noticed.
void Walker::open_user_class(const Item& item) {
  builder_.expect(read_member(item, &PyType_Type, "__mro__").ptr());
  follow_used_members(item, &PyType_Type, {"__name__", "__qualname__"});
  const std::vector<nb::object> entries =
      builder_.open({.read = Read::Entries,
                     .style = Style::ClassAttribute,
                     .holder = builder_.pin(as_type(item.object)->tp_dict),
                     .from = item.from});
  for (size_t i = 0; i < entries.size(); i += 2) {
    const std::string_view name = text_of(entries[i].ptr());
    PyObject* value = entries[i + 1].ptr();
    builder_.expect(entries[i].ptr());
    if (Py_TYPE(value) == &PyMemberDescr_Type || Py_TYPE(value) == &PyGetSetDescr_Type) {
      builder_.expect(value);
    } else if (names_.is_named(name) || is_special_method(name, value) ||
               (names_.dynamic && is_data_name(name) && name != "_backward_cls")) {
      take(value);
    } else {
      builder_.ignore();
    }
  }
}

void Walker::open_module(const Item& item) {
  PyObject* dict = PyModule_GetDict(item.object);
  const Item entries = {dict, builder_.pin(dict), item.from, Way::AsAllAttributes};
  const bool is_library = is_library_module(text_of(PyDict_GetItemString(dict, "__name__")));
  if (item.way == Way::ForLibrary && !is_library) return;
  const nb::handle type = nb::handle(item.object).type();
  if (is_python_class(as_type(type))) {
    enqueue({type.ptr(), builder_.pin(type.ptr()), item.from, Way::ForLibrary});
  }
  if (names_.dynamic && !is_library) {
    enqueue(entries);
    return;
  }
  for (const auto& [text, attribute] : names_.attributes) {
    PyObject* name = attribute.name.ptr();
    const bool is_used = attribute.by_user && item.way == Way::Whole;
    const bool matters =
        is_used || (is_library ? PyDict_GetItem(dict, name) != nullptr : text == "__getattr__");
    if (!matters) continue;
    follow(entries, {.read = Read::Entry, .style = Style::Attribute, .key = name, .name = name},
           is_used || !is_library ? Care::Full : Care::Identity);
  }
}

}  // namespace finegrad::python
