// The Python object that stands in for a torch.Tensor while a decorated function runs.
#pragma once

#include <nanobind/nanobind.h>

#include "finegrad/tape/tensor.h"

namespace finegrad::python {

namespace nb = nanobind;

struct NativeTensor {
  PyObject ob_base;
  Tensor value;    // undefined once the object has outlived its call
  PyObject* real;  // the torch.Tensor that it was made from, or that it now forwards to; or null
  PyObject* dict;
  PyObject* weak_references;
  NativeTensor* next;  // in the list of live objects of the call that made it
  NativeTensor** link;
  Py_hash_t hash;  // 0 until it is asked for
};

extern PyTypeObject* native_tensor_type;

inline bool is_native(PyObject* object) { return Py_TYPE(object) == native_tensor_type; }
inline NativeTensor* as_native(PyObject* object) { return reinterpret_cast<NativeTensor*>(object); }

// A new reference to a new object, listed with the current call.
PyObject* wrap(Tensor value);
// The type's `tp_dealloc`.
void free_native(PyObject* object);

}  // namespace finegrad::python
