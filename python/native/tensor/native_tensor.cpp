// The native tensor's type, and the life of its objects.
#include "native/tensor/native_tensor.h"

#include <structmember.h>

#include <new>

#include "native/call/tally.h"
#include "native/tensor/convert.h"
#include "native/tensor/slots.h"

namespace finegrad::python {

PyTypeObject* native_tensor_type = nullptr;

namespace {

// Dead objects, chained through `next`. The GIL guards them.
constexpr int kSpareLimit = 4096;
NativeTensor* spare = nullptr;
int spare_count = 0;

Member repr_member;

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

void deallocate(PyObject* object) {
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

// PyTorch hashes a tensor by its identity, so a stand-in hashes as its original does. The hash is
// kept, because an object may come to forward to a tensor while it is a key.
Py_hash_t hash(PyObject* object) {
  NativeTensor* self = as_native(object);
  if (self->hash == 0) {
    self->hash = reinterpret_cast<Py_hash_t>(self->real != nullptr ? self->real : object);
  }
  return self->hash;
}

PyObject* repr(PyObject* self) { return repr_member(self); }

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

void create_native_tensor_type(nb::module_& module) {
  static PyMemberDef offsets[] = {
      {"__dictoffset__", T_PYSSIZET, offsetof(NativeTensor, dict), READONLY, nullptr},
      {"__weaklistoffset__", T_PYSSIZET, offsetof(NativeTensor, weak_references), READONLY,
       nullptr},
      {}};
  static PyGetSetDef dict[] = {
      {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, nullptr, nullptr}, {}};
  repr_member = Member::named("__repr__");

  Slots slots = {slot(Py_tp_dealloc, deallocate),
                 slot(Py_tp_hash, hash),
                 slot(Py_tp_repr, repr),
                 {Py_tp_members, offsets},
                 {Py_tp_getset, dict}};
  add_number_slots(slots);
  add_mapping_slots(slots);
  slots.push_back({});
  PyType_Spec spec = {"finegrad._native.Tensor", sizeof(NativeTensor), 0,
                      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots.data()};
  nb::object type = own(PyType_FromSpec(&spec));
  module.attr("Tensor") = type;
  native_tensor_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
  mirror_tensor_members();
  add_bridge_members(native_tensor_type);
  PyType_Modified(native_tensor_type);
}

}  // namespace finegrad::python
