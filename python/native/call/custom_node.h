// The node that a call of a `torch.autograd.Function` leaves on the tape, and its backward.
#pragma once

#include "native/tensor/python_api.h"

namespace finegrad::python {

using Objects = std::span<PyObject* const>;

inline bool contains(Objects objects, PyObject* object) {
  return std::ranges::find(objects, object) != objects.end();
}

// A tuple's items, or else the object alone.
inline Objects spread(PyObject* const& object) {
  return PyTuple_Check(object) ? items_of(object) : Objects(&object, 1);
}

void load_custom_nodes();

// How many nodes with a backward in Python this thread has made.
int64_t custom_nodes_made();

// A `ctx`.
nb::object new_context();

// What `apply` returns, given what `forward` has returned and left on its context. Nothing goes on
// the tape unless `is_recorded`.
nb::object record_custom_call(nb::handle type, const nb::object& context, Objects inputs,
                              PyObject* result, bool is_recorded);

}  // namespace finegrad::python
