// Tensors of other dtypes in a trace.
//
// While tracing, a half, complex or small integer result becomes an object without a value of its
// own, so every op on it falls back. The tape works on its encoding: a native tensor of a dtype
// that holds it exactly. That lets a plan replay those ops.
#pragma once

#include "native/call/state.h"

namespace finegrad::python {

// `model` is an empty torch tensor of the dtype that the new object shows.
inline nb::object make_encoded(Tensor encoding, nb::handle model) {
  const nb::object object = wrapped(Tensor());
  as_native(object.ptr())->real = Py_NewRef(model.ptr());
  nb::setattr(object, FINEGRAD_NAME("_finegrad_encoding"), wrapped(std::move(encoding)));
  nearest_call()->encoded.add(as_native(object.ptr()));
  return object;
}

// The native object with its encoding, or null if it is not such a tensor.
inline PyObject* encoding_of(PyObject* object) {
  if (!is_native(object) || as_native(object)->dict == nullptr) return nullptr;
  return PyDict_GetItem(as_native(object)->dict, FINEGRAD_NAME("_finegrad_encoding").ptr());
}

// `tensor_of` the object, or of its encoding.
inline const Tensor* tape_value_of(PyObject* object) {
  PyObject* encoding = encoding_of(object);
  return tensor_of(encoding != nullptr ? encoding : object);
}

}  // namespace finegrad::python
