// Puts the native tensor's type together.
#include <Python.h>
#include <structmember.h>

#include "native/slots/slots.h"
#include "native/tensor/convert.h"

namespace finegrad::python {
namespace {

Member repr_member;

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

void create_native_tensor_type(nb::module_& module) {
  static PyMemberDef offsets[] = {
      {"__dictoffset__", T_PYSSIZET, offsetof(NativeTensor, dict), READONLY, nullptr},
      {"__weaklistoffset__", T_PYSSIZET, offsetof(NativeTensor, weak_references), READONLY,
       nullptr},
      {}};
  static PyGetSetDef dict[] = {
      {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, nullptr, nullptr}, {}};
  repr_member = Member::named("__repr__");

  Slots slots = {slot(Py_tp_dealloc, free_native),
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
