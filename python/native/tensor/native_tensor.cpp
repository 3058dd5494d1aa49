// The life of a native tensor's object.
#include "native/tensor/native_tensor.h"

#include <new>

#include "native/tensor/running_call.h"
#include "native/tensor/tally.h"

namespace finegrad::python {

PyTypeObject* native_tensor_type = nullptr;

namespace {

// Dead objects, chained through `next`. The GIL guards them.
constexpr int kSpareLimit = 4096;
NativeTensor* spare = nullptr;
int spare_count = 0;

[[gnu::noinline]] NativeTensor* allocate_anew() {
  void* memory = PyObject_Malloc(sizeof(NativeTensor));
  if (memory == nullptr) throw std::bad_alloc();
  return as_native(PyObject_Init(static_cast<PyObject*>(memory), native_tensor_type));
}

// A spare object keeps its type and its reference to that.
NativeTensor* allocate() {
  if (spare == nullptr) return allocate_anew();
  NativeTensor* object = std::exchange(spare, spare->next);
  --spare_count;
  Py_SET_REFCNT(&object->ob_base, 1);
  return object;
}

}  // namespace

PyObject* wrap(Tensor value) {
  NativeTensor* self = allocate();
  new (&self->value) Tensor(std::move(value));
  self->real = self->dict = self->weak_references = nullptr;
  self->next = nullptr;
  self->link = nullptr;
  self->hash = 0;
  enlist(self);
  ++tally.objects;
  return &self->ob_base;
}

void free_native(PyObject* object) {
  NativeTensor* self = as_native(object);
  if (self->link != nullptr) {
    *self->link = self->next;
    if (self->next != nullptr) self->next->link = self->link;
  }
  if (self->weak_references != nullptr) PyObject_ClearWeakRefs(object);
  Py_XDECREF(self->dict);
  Py_XDECREF(self->real);
  self->value.~Tensor();
  if (spare_count == kSpareLimit) {
    PyObject_Free(self);
    Py_DECREF(native_tensor_type);
    return;
  }
  self->next = std::exchange(spare, self);
  ++spare_count;
}

}  // namespace finegrad::python
