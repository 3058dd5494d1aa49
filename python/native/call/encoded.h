// Tensors of other dtypes in a trace.
//
// While tracing, a half, complex or small integer result becomes an object without a value of its
// own, so every op on it falls back. The tape works on its encoding: a native tensor of a dtype
// that holds it exactly. That lets a plan replay those ops. A tensor from outside stays itself, and
// the plan's inputs are its parts: its encoding, or the indices and values of a sparse one.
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

// A tuple of what describes a torch tensor that finegrad cannot hold, and of its parts; the same
// one until the next hand-over. None if it needs no parts, or can have none.
nb::object parts_of_input(PyObject* real);

// The torch tensor that encodes a tensor from outside in the running trace, or null.
PyObject* input_encoding(PyObject* real);

// `tensor_of` the object, or of its encoding.
inline const Tensor* tape_value_of(PyObject* object) {
  PyObject* encoding = encoding_of(object);
  return tensor_of(encoding != nullptr ? encoding : object);
}

// The same, also for a tensor from outside.
inline const Tensor* operand_value_of(PyObject* object) {
  const Tensor* value = tape_value_of(object);
  PyObject* encoding = value == nullptr ? input_encoding(object) : nullptr;
  return encoding != nullptr ? tensor_of(encoding) : value;
}

}  // namespace finegrad::python
