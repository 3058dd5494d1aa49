// Small tools for code that Python calls through raw slots, and that calls Python.
#pragma once

#include <vector>

#include "finegrad/tensor/error.h"
#include "native/tensor/convert.h"

namespace finegrad::python {

// Raises the Python exception that `error` is named for.
inline void set_python_error(const Error& error) {
  PyObject* type = PyExc_RuntimeError;
  if (dynamic_cast<const IndexError*>(&error) != nullptr) type = PyExc_IndexError;
  if (dynamic_cast<const ValueError*>(&error) != nullptr) type = PyExc_ValueError;
  if (dynamic_cast<const TypeError*>(&error) != nullptr) type = PyExc_TypeError;
  PyErr_SetString(type, error.what());
}

// The object that `body` returns as a new reference, or null with a Python error set.
template <class F>
PyObject* guarded(const F& body) noexcept {
  try {
    return body().release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const Error& error) {
    set_python_error(error);
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

// An interned string that lasts as long as the process.
#define FINEGRAD_NAME(text)                                         \
  ([] {                                                             \
    static PyObject* const name = PyUnicode_InternFromString(text); \
    return nb::handle(name);                                        \
  }())

inline PyObject* as_object(NativeTensor* object) { return &object->ob_base; }
inline PyTypeObject* as_type(nb::handle type) {
  return reinterpret_cast<PyTypeObject*>(type.ptr());
}
inline nb::object wrapped(Tensor value) { return nb::steal(wrap(std::move(value))); }
inline nb::object wrapped_or_none(Tensor value) {
  return value.defined() ? wrapped(std::move(value)) : nb::none();
}

inline bool is_container(PyObject* object) {
  return is_list_or_tuple(object) || PyDict_Check(object);
}

inline bool is_true(nb::handle object) {
  const int truth = PyObject_IsTrue(object.ptr());
  if (truth < 0) throw nb::python_error();
  return truth == 1;
}

inline nb::object call_method(nb::handle object, nb::handle name) {
  return own(PyObject_CallMethodNoArgs(object.ptr(), name.ptr()));
}

inline Arguments vector_arguments(PyObject* const* values, size_t count, PyObject* keywords) {
  return {values, static_cast<size_t>(PyVectorcall_NARGS(count)), keywords};
}

inline size_t keyword_count(const Arguments& arguments) {
  return arguments.keywords == nullptr ? 0 : Py_SIZE(arguments.keywords);
}

// The positional values, then those of the keywords.
inline std::span<PyObject* const> all_of(const Arguments& arguments) {
  return {arguments.values, arguments.count + keyword_count(arguments)};
}

inline Arguments without_first(const Arguments& arguments, size_t count = 1) {
  return {arguments.values + count, arguments.count - count, arguments.keywords};
}

inline nb::object call_with(nb::handle function, const Arguments& arguments) {
  return own(
      PyObject_Vectorcall(function.ptr(), arguments.values, arguments.count, arguments.keywords));
}

// The argument at `position` or with this name; null if there is none.
inline PyObject* argument(const Arguments& arguments, size_t position, const char* name) {
  if (position < arguments.count) return arguments.values[position];
  for (size_t i = 0; i < keyword_count(arguments); ++i) {
    if (PyUnicode_CompareWithASCIIString(items_of(arguments.keywords)[i], name) == 0) {
      return arguments.values[arguments.count + i];
    }
  }
  return nullptr;
}

inline bool flag(const Arguments& arguments, size_t position, const char* name, bool otherwise) {
  PyObject* value = argument(arguments, position, name);
  return value == nullptr || value == Py_None ? otherwise : is_true(value);
}

inline nb::tuple positional_of(const Arguments& arguments) {
  nb::object tuple = own(PyTuple_New(static_cast<Py_ssize_t>(arguments.count)));
  for (size_t i = 0; i < arguments.count; ++i) {
    PyTuple_SET_ITEM(tuple.ptr(), i, Py_NewRef(arguments.values[i]));
  }
  return nb::steal<nb::tuple>(tuple.release());
}

inline nb::dict keywords_of(const Arguments& arguments) {
  nb::dict keywords;
  for (size_t i = 0; i < keyword_count(arguments); ++i) {
    keywords[nb::handle(items_of(arguments.keywords)[i])] =
        nb::handle(arguments.values[arguments.count + i]);
  }
  return keywords;
}

// Calls `f` with a sequence and an optional dictionary as `Arguments`.
template <class F>
auto with_arguments(PyObject* args, PyObject* kwargs, const F& f) {
  const std::span<PyObject* const> items = items_of(args);
  if (kwargs == nullptr || kwargs == Py_None || PyDict_GET_SIZE(kwargs) == 0) {
    return f(Arguments{items.data(), items.size(), nullptr});
  }
  std::vector<PyObject*> values(items.begin(), items.end());
  for (const auto [name, value] : nb::borrow<nb::dict>(kwargs)) values.push_back(value.ptr());
  const nb::object names = own(PySequence_Tuple(kwargs));
  return f(Arguments{values.data(), items.size(), names.ptr()});
}

}  // namespace finegrad::python
