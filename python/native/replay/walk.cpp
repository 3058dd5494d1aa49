// Walks containers, instances, tensors and arrays.
#include "native/replay/walk.h"

#include "native/call/encoded.h"
#include "native/replay/walker.h"

namespace finegrad::python {
namespace {

// Beyond these, comparing the state would cost more than most calls do.
constexpr size_t kMostReferences = 500'000;
constexpr Py_ssize_t kLargestArray = 16 << 20;

constexpr const char* kPassAsTensor = "Pass the data that the call needs as a tensor.";

bool is_c_descriptor(PyObject* object) {
  const PyTypeObject* type = Py_TYPE(object);
  return type == &PyMethodDescr_Type || type == &PyClassMethodDescr_Type ||
         type == &PyWrapperDescr_Type || type == &PyGetSetDescr_Type ||
         type == &PyMemberDescr_Type ||
         std::string_view(type->tp_name).ends_with("collections._tuplegetter");
}

bool is_c_callable(PyObject* object) {
  return PyCFunction_Check(object) || is_c_descriptor(object) || is_pure_wrapper(object);
}

// Its C part cannot change, and cannot be compared without calling the subclass.
bool extends_a_value(PyObject* object) {
  return PyLong_Check(object) || PyFloat_Check(object) || PyUnicode_Check(object) ||
         PyBytes_Check(object);
}

// A plan may keep such an object for a custom backward, which can read more of it than the body
// did.
bool is_kept_by_plans(PyObject* object) {
  PyTypeObject* type = Py_TYPE(object);
  if (type == known().generator || extends_a_value(object)) return true;
  return is_python_class(type) &&
         PyObject_IsSubclass(nb::handle(type).ptr(), known().enums_and_numbers.ptr()) == 1;
}

// Whether it is, or may wrap, a function written in Python.
bool may_hold_code(PyObject* object) {
  PyTypeObject* type = Py_TYPE(object);
  return PyMethod_Check(object) || type == &PyClassMethod_Type || type == &PyStaticMethod_Type ||
         type == &PyProperty_Type ||
         (is_python_class(type) &&
          (type->tp_call != nullptr || (type->tp_descr_get != nullptr && !is_library_class(type))));
}

// Whether library code was written for its attributes, and so may compute their names.
bool extends_a_library_class(PyTypeObject* type) {
  for (const nb::handle base : nb::borrow<nb::tuple>(type->tp_mro)) {
    PyTypeObject* candidate = as_type(base);
    if (candidate != known().module && is_python_class(candidate) && is_library_class(candidate)) {
      return true;
    }
  }
  return false;
}

bool is_registry(std::string_view name) {
  return name == "_parameters" || name == "_buffers" || name == "_modules";
}

}  // namespace

Survey walk(const Census& census, std::span<const WalkRoot> roots, bool within_call) {
  const auto vocabulary = std::make_shared<Vocabulary>(census);
  while (true) {
    if (std::optional<Survey> survey = Walker(vocabulary, within_call).run(roots))
      return std::move(*survey);
  }
}

Reason Survey::find_unreached(const Census& census) const {
  for (const auto& [key, code] : census.codes()) {
    if (code.author != Author::User || reached_code.contains(key)) continue;
    return because("`" + std::string(text_of(code.get()->co_name)) + "` at " +
                       place_of(code.get(), code.get()->co_firstlineno) +
                       " ran, but was reached in a way that cannot be guarded",
                   "Call it by name, or move the call out of the decorated function.");
  }
  return nullptr;
}

std::optional<Survey> Walker::run(std::span<const WalkRoot> roots) && {
  survey_.refusal = names_.refusal;
  for (const nb::object& literal : names_.literals) add_strings(literal.ptr());
  for (const WalkRoot& root : roots) {
    const Holder holder = builder_.add_root(root.object, root.name);
    enqueue({root.object.ptr(), holder, {-1, holder.binding}, Way::Whole, root.item_names.ptr()});
  }
  for (; !queue_.empty() && !survey_.refusal; queue_.pop_front()) {
    open(queue_.front());
    if (builder_.guard().size() > kMostReferences) {
      refuse(queue_.front().from, "is part of more state than a guard can compare", kPassAsTensor);
    }
  }
  if (names_grew_ && !survey_.refusal) return std::nullopt;
  std::tie(survey_.guard, survey_.bindings) = std::move(builder_).finish();
  return std::move(survey_);
}

void Walker::take(PyObject* object, Care care) {
  const Position position = builder_.position();
  if (object == nullptr || is_value(object)) {
    builder_.expect(object);
    if (object != nullptr && care == Care::Full) add_strings(object);
    return;
  }
  const bool is_function = PyFunction_Check(object);
  const bool is_namespace = PyType_Check(object) || PyModule_Check(object);
  const bool is_followed = care == Care::Full || is_function || may_hold_code(object);
  const bool is_pinned = is_namespace || is_c_callable(object) || is_kept_by_plans(object) ||
                         (is_function && is_pinned_function(object));
  if (is_followed && !is_pinned) {
    enqueue({object, builder_.bind(object), position});
    return;
  }
  builder_.expect(object);
  if (is_followed) {
    enqueue({object, {object}, position});
  } else if (is_namespace) {
    enqueue({object, {object}, position, Way::ForLibrary});
  }
}

Walker::Item Walker::bind(PyObject* object, Way way) {
  const Position position = builder_.position();
  return {object, builder_.bind(object), position, way};
}

void Walker::enqueue(const Item& item) {
  uint8_t& ways = opened_[item.object];
  const uint8_t bit = 1 << static_cast<int>(item.way);
  if ((ways & bit) == 0) queue_.push_back(item);
  ways |= bit;
}

void Walker::follow(const Item& item, Probe probe, Care care) {
  probe.holder = item.holder;
  probe.from = item.from;
  for (const nb::object& found : builder_.open(probe)) take(found.ptr(), care);
}

void Walker::follow_member(const Item& item, PyTypeObject* type, const char* name, Style style) {
  const nb::str text(name);
  follow(item, {.read = Read::Descriptor,
                .style = style,
                .key = _PyType_Lookup(type, text.ptr()),
                .name = text.ptr()});
}

nb::object Walker::read_member(const Item& item, PyTypeObject* type, const char* name) {
  return builder_.open({.read = Read::Descriptor,
                        .holder = item.holder,
                        .key = _PyType_Lookup(type, nb::str(name).ptr()),
                        .from = item.from})[0];
}

void Walker::open(const Item& item) {
  PyObject* object = item.object;
  if (item.way == Way::AsAttributes || item.way == Way::AsAllAttributes) {
    open_attributes(item);
  } else if (PyType_Check(object)) {
    open_class(item);
  } else if (PyModule_Check(object)) {
    open_module(item);
  } else if (is_c_callable(object)) {
    open_c_callable(item);
  } else if (is_native(object) && !within_call_) {
    refuse(item.from, "is a tensor of another call that is still running",
           "Decorate only the outer function.");
  } else if (open_contents(item, c_base(Py_TYPE(object)))) {
    open_instance(item);
  } else {
    obey(Verdict::Unlisted, item, std::string("is a `") + Py_TYPE(object)->tp_name + '`');
  }
}

// Guards what the C part of an object holds. False if that is not known.
bool Walker::open_contents(const Item& item, PyTypeObject* base) {
  const auto members = [&](std::initializer_list<const char*> names) {
    for (const char* name : names) follow_member(item, base, name, Style::Hidden);
  };
  const Probe iterate = {.read = Read::Members, .key = nb::handle(base).ptr()};
  const std::string_view name = base->tp_name;
  if (base == &PyList_Type || PyTuple_Check(item.object)) {
    follow(item, {.read = Read::Items, .style = Style::Subscript, .name = item.item_names});
  } else if (base == &PyDict_Type || base == &PyODict_Type || base == known().default_dict) {
    follow(item, {.read = Read::Entries, .style = Style::Subscript});
    // An OrderedDict keeps its order apart from its entries.
    if (base == &PyODict_Type && PyDict_GET_SIZE(item.object) > 1) follow(item, iterate);
    if (base == known().default_dict) members({"default_factory"});
  } else if (base == &PySet_Type || base == &PyFrozenSet_Type || base == known().deque) {
    follow(item, iterate);
    if (base == known().deque) members({"maxlen"});
  } else if (is_tensor(item.object)) {
    open_tensor(item);
  } else if (base == &PyFunction_Type) {
    open_function(item);
  } else if (base == &PyMethod_Type) {
    const nb::str self("self");
    members({"__func__"});
    follow(item, {.read = Read::Descriptor,
                  .style = Style::Variable,
                  .key = _PyType_Lookup(base, nb::str("__self__").ptr()),
                  .name = self.ptr()});
  } else if (base == &PyClassMethod_Type || base == &PyStaticMethod_Type) {
    members({"__func__"});
  } else if (base == &PyProperty_Type) {
    members({"fget", "fset", "fdel"});
  } else if (base == known().partial) {
    members({"func", "args", "keywords"});
  } else if (base == &PySlice_Type) {
    members({"start", "stop", "step"});
  } else if (PyWeakref_CheckRefExact(item.object) || base == &PyDictProxy_Type) {
    follow(item, {.read = Read::Referent});
  } else if (base == known().ndarray || base == known().array || base == &PyByteArray_Type) {
    open_array(item);
  } else if (base == known().generator) {
    survey_.generators.push_back(nb::borrow(item.object));
    forbid(unsafe_generator_attributes(), item, "a random generator");
    if (names_.copies)
      refuse(item.from, "is a random generator, which the body may copy", kMoveOut);
  } else {
    return base == &PyBaseObject_Type || base == known().simple_namespace ||
           name == "typing.Generic" || extends_a_value(item.object);
  }
  return true;
}

// Guards the class, the slots and the attributes of an object.
void Walker::open_instance(const Item& item) {
  PyTypeObject* type = Py_TYPE(item.object);
  if (is_python_class(type)) {
    for (const auto& [name, descriptor] : slots_of(type, item.from)) {
      follow(
          item,
          {.read = Read::Descriptor, .style = Style::Attribute, .key = descriptor, .name = name});
    }
  }
  if (!has_dict(type) || (PyFunction_Check(item.object) && item.holder.pinned != nullptr)) return;
  // C compares and prints a SimpleNamespace by all its attributes.
  const bool reads_all = names_.dynamic || c_base(type) == known().simple_namespace ||
                         (names_.library_dynamic && extends_a_library_class(type));
  const nb::object dict =
      builder_.open({.read = Read::Namespace, .holder = item.holder, .from = item.from})[0];
  enqueue(bind(dict.ptr(), reads_all ? Way::AsAllAttributes : Way::AsAttributes));
}

// All keys are guarded, so that a new attribute is noticed, but only the values that have a name.
void Walker::open_attributes(const Item& item) {
  const std::vector<nb::object> entries = builder_.open(
      {.read = Read::Entries, .style = Style::Attribute, .holder = item.holder, .from = item.from});
  for (size_t i = 0; i < entries.size(); i += 2) {
    const std::string_view name = text_of(entries[i].ptr());
    PyObject* value = entries[i + 1].ptr();
    const bool is_named = names_.is_named(name);
    builder_.expect(entries[i].ptr());
    if (is_registry(name) && !is_named && PyDict_Check(value)) {
      const bool reads_all = names_.dynamic || names_.library_dynamic;
      enqueue(bind(value, reads_all ? Way::AsAllAttributes : Way::AsAttributes));
    } else if (is_named ? !name.starts_with("_finegrad")
                        : item.way == Way::AsAllAttributes && is_data_name(name)) {
      take(value);
    } else {
      builder_.ignore();
    }
  }
}

// A plan checks dtype, layout and the need of a gradient. This guards what else a body can see.
void Walker::open_tensor(const Item& item) {
  if (within_call_ || parts_of_input(item.object).is_none()) {
    survey_.tensors.push_back(item.holder.binding);
  } else {
    follow(item, {.read = Read::Parts});
  }
  if (within_call_) {
    if (names_.takes_gradients || names_.is_named("is_leaf")) {
      refuse(item.from, "has a history that the body can ask about", "");
    }
    return;
  }
  PyTypeObject* base = c_base(Py_TYPE(item.object));
  follow_member(item, base, "is_leaf", Style::Attribute);
  if (names_.takes_gradients) follow_member(item, base, "_backward_hooks", Style::Attribute);
}

void Walker::open_array(const Item& item) {
  const nb::object view = nb::steal(PyMemoryView_FromObject(item.object));
  if (!view.is_valid()) PyErr_Clear();
  const Py_buffer* buffer = view.is_valid() ? PyMemoryView_GET_BUFFER(view.ptr()) : nullptr;
  if (buffer == nullptr || std::string_view(buffer->format).find('O') != std::string_view::npos) {
    refuse(item.from, "is an array of something other than numbers", kPassAsTensor);
  } else if (buffer->len > kLargestArray) {
    refuse(item.from, "is an array too large to compare at each call", kPassAsTensor);
  } else {
    follow(item, {.read = Read::Contents}, Care::Identity);
    forbid(unsafe_array_attributes(), item, "an array");
  }
}

void Walker::add_name(PyObject* name) {
  names_grew_ = names_.add_attribute(name, Author::User) || names_grew_;
}

// Once names are computed, any string may be one.
void Walker::add_strings(PyObject* value) {
  if (!names_.dynamic) return;
  if (PyTuple_CheckExact(value) || PyFrozenSet_CheckExact(value)) {
    for (const nb::handle item : nb::handle(value)) add_strings(item.ptr());
  } else if (PyUnicode_Check(value) && PyUnicode_IsIdentifier(value) == 1) {
    const std::string name(text_of(value));
    if (judge_attribute(name, Author::User) == Verdict::Unlisted && !survey_.refusal) {
      survey_.refusal = because("the body may use `." + name + "` through `getattr`" +
                                    names_.where("getattr") + ", which a plan cannot repeat",
                                kMoveOut);
    }
    add_name(value);
  }
}

void Walker::obey(Verdict verdict, const Item& item, const std::string& what) {
  if (verdict == Verdict::Dynamic) {
    learn(names_.dynamic);
  } else if (verdict == Verdict::Unlisted) {
    refuse(item.from, what + ", which may have an effect or state that cannot be guarded",
           "Use it outside the decorated function, and pass in what it gives.");
  }
}

void Walker::forbid(std::span<const char* const> attributes, const Item& item, const char* what) {
  for (const char* name : attributes) {
    if (!names_.is_used(name)) continue;
    refuse(item.from,
           std::string("is ") + what + ", and the body uses `." + name + '`' + names_.where(name),
           kMoveOut);
  }
}

void Walker::refuse(Position position, const std::string& cause, const char* remedy) {
  if (survey_.refusal) return;
  survey_.refusal = because(builder_.guard().describe(position) + ' ' + cause, remedy);
}

}  // namespace finegrad::python
