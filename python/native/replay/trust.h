// The lists on which replay rests: which code, callables and types are known to hide no state.
// Whatever is not listed here makes a call eager.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <span>
#include <string_view>

#include "native/call/call.h"
#include "native/tensor/python_api.h"

namespace finegrad::python {

namespace nb = nanobind;

// The characters of a string, for as long as it lives. Empty for anything else.
std::string_view text_of(PyObject* string);

enum class Author : uint8_t {
  User,      // everything that it names is guarded, and must be of a listed kind
  Library,   // trusted to depend only on its arguments, and on the identity of what it names
  Finegrad,  // stands between a caller and a callee, and changes neither
};
Author author_of(PyCodeObject* code);

// Whether the file is outside the standard library and the installed packages.
bool is_project_file(std::string_view file);

// Whether a module is one whose set of names is fixed.
bool is_library_module(std::string_view name);
// Whether a class written in Python is one of PyTorch's.
bool is_library_class(PyTypeObject* type);

// Whether a class statement made it, so that its instances hold nothing but attributes.
bool is_python_class(PyTypeObject* type);
bool has_dict(const PyTypeObject* type);
// The nearest base that is written in C.
PyTypeObject* c_base(PyTypeObject* type);

enum class Verdict : uint8_t {
  Pure,
  Dynamic,  // pure, but it reads or writes attributes whose names are values
  Unlisted,
};
Verdict judge_c_function(PyObject* function);
// A callable object written in C that runs only arithmetic, or Python that the census shows.
bool is_pure_wrapper(PyObject* object);
Verdict judge_c_type(PyTypeObject* type);
// Of an attribute's name, whichever object it is looked up on.
Verdict judge_attribute(std::string_view name, Author author);

// Attributes that native code reads on behalf of a body, so that no census shows them.
std::span<const char* const> implicit_attributes();
// Attributes that must not be used on an array or a random generator from outside the body.
std::span<const char* const> unsafe_array_attributes();
std::span<const char* const> unsafe_generator_attributes();

// Immutable, and holding only such objects, so that an equal one serves as well.
bool is_value(PyObject* object);
// Whether they are one object, or values that no computation tells apart.
bool same_value(PyObject* a, PyObject* b);

// Types and objects of other packages. The references last as long as the process.
struct Known {
  PyTypeObject *array, *deque, *default_dict, *simple_namespace, *partial;
  PyTypeObject *ndarray, *numpy_scalar, *numpy_void, *numpy_dtype;
  PyTypeObject *module, *function, *generator;
  nb::handle autograd_grad, shallow_copy;
  nb::handle default_generator;
  nb::handle enums_and_numbers;  // a tuple of classes
  nb::handle global_hooks;       // a tuple of the dicts that hold the hooks of all modules
};
const Known& known();
void load_known();

}  // namespace finegrad::python
