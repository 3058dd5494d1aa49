// Python values to and from C++ ones. `parse` accepts what PyTorch's argument parser accepts, or
// less: it returns false, with no error set, for a value that PyTorch should judge.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "native/tensor/running_call.h"

namespace finegrad::python {

// Looks up the objects of torch and NumPy that the conversions need.
void load_conversions();

// `tensor_of`, without a call for the usual case.
inline const Tensor* peek(PyObject* object) {
  if (is_native(object) && as_native(object)->value.defined()) return &as_native(object)->value;
  return tensor_of(object);
}

inline bool is_list_or_tuple(PyObject* object) {
  return PyTuple_Check(object) || PyList_Check(object);
}

inline std::span<PyObject* const> items_of(PyObject* list_or_tuple) {
  return {PySequence_Fast_ITEMS(list_or_tuple), static_cast<size_t>(Py_SIZE(list_or_tuple))};
}

// Takes over a new reference from the C API, or throws the error that came instead.
inline nb::object own(PyObject* object) {
  if (object == nullptr) throw nb::python_error();
  return nb::steal(object);
}

// Of an int or a subclass; false if it needs more than 64 bits.
inline bool parse_long(PyObject* object, int64_t& out) {
  auto* number = reinterpret_cast<PyLongObject*>(object);
#if PY_VERSION_HEX >= 0x030C0000
  if (PyUnstable_Long_IsCompact(number) != 0) {
    out = PyUnstable_Long_CompactValue(number);
    return true;
  }
#else
  // The size is the count of digits, with the number's sign.
  if (const Py_ssize_t sign = Py_SIZE(object); sign >= -1 && sign <= 1) {
    out = sign == 0 ? 0 : sign * number->ob_digit[0];
    return true;
  }
#endif
  int overflow = 0;
  out = PyLong_AsLongLongAndOverflow(object, &overflow);
  return overflow == 0;
}

// A tensor argument, which its Python object keeps alive.
struct TensorArgument {
  const Tensor* tensor = nullptr;
  operator const Tensor&() const { return *tensor; }
};

// Undefined for None.
struct OptionalTensor : Tensor {};

// A tensor, or else a number.
struct Operand {
  const Tensor* tensor = nullptr;
  Scalar number = false;

  DType dtype() const { return tensor != nullptr ? tensor->dtype() : number.dtype(); }
};

// One dimension or several. None, meaning all, gives none.
struct Axes : Dims {};

bool parse_rare_number(PyObject* object, Scalar& out);

inline bool parse(PyObject* object, Scalar& out) {
  if (PyFloat_CheckExact(object)) {
    out = PyFloat_AS_DOUBLE(object);
    return true;
  }
  if (int64_t value = 0; PyLong_CheckExact(object) && parse_long(object, value)) {
    out = value;
    return true;
  }
  return parse_rare_number(object, out);
}

inline bool parse(PyObject* object, TensorArgument& out) {
  out.tensor = peek(object);
  return out.tensor != nullptr;
}

inline bool parse(PyObject* object, Operand& out) {
  if (!is_native(object) && parse(object, out.number)) return true;
  out.tensor = peek(object);
  return out.tensor != nullptr;
}

inline bool parse(PyObject* object, PyObject*& out) {
  out = object;
  return true;
}

inline bool parse(PyObject* object, bool& out) {
  out = object == Py_True;
  return PyBool_Check(object);
}

// Also reads a 0-d integer tensor.
bool parse(PyObject* object, int64_t& out);
bool parse(PyObject* object, double& out);
bool parse(PyObject* object, std::string_view& out);
bool parse(PyObject* object, DType& out);
bool parse(PyObject* object, OptionalTensor& out);
bool parse(PyObject* object, Axes& out);
// These three take a list or a tuple.
bool parse(PyObject* object, Dims& out);
bool parse(PyObject* object, std::vector<int64_t>& out);
bool parse(PyObject* object, std::vector<Tensor>& out);

template <class V>
bool parse(PyObject* object, std::optional<V>& out) {
  if (object == Py_None) return true;
  if constexpr (std::same_as<V, Scalar>) {
    return parse(object, out.emplace(false));
  } else {
    return parse(object, out.emplace());
  }
}

// Whether it is the CPU, as a string or a torch.device, without an index.
bool is_cpu_device(PyObject* object);

// The dtype for one of NumPy's scalar types, if it is one and finegrad has that dtype.
std::optional<DType> numpy_dtype(PyObject* type);

// Each returns a new reference, or throws.
inline PyObject* to_python(Tensor value) { return wrap(std::move(value)); }
inline PyObject* to_python(nb::object value) { return value.release().ptr(); }
PyObject* to_python(Scalar value);
PyObject* to_python(DType dtype);
PyObject* to_python(std::vector<Tensor> values);
PyObject* to_python(std::pair<Tensor, Tensor> values);

// A torch.Size.
nb::object size_object(const Layout& layout);
nb::tuple tuple_of(const Dims& values);

}  // namespace finegrad::python
