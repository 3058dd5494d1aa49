#include "native/call/swaps.h"

#include <structmember.h>

namespace finegrad::python {
namespace {

// A callable that takes the place of `original` in a module or a class.
struct Door {
  PyObject ob_base;
  vectorcallfunc vectorcall;
  Handler handler;
  PyObject* original;
};
PyTypeObject* door_type = nullptr;

Door& as_door(PyObject* object) { return *reinterpret_cast<Door*>(object); }

PyObject* call_door(PyObject* self, PyObject* const* values, size_t count, PyObject* keywords) {
  const Door& door = as_door(self);
  return guarded(
      [&] { return door.handler(door.original, vector_arguments(values, count, keywords)); });
}

PyObject* bind_door(PyObject* self, PyObject* instance, PyObject* /*type*/) {
  return instance == nullptr ? Py_NewRef(self) : PyMethod_New(self, instance);
}

PyObject* door_attribute(PyObject* self, PyObject* name) {
  return PyObject_GetAttr(as_door(self).original, name);
}

}  // namespace

nb::object make_door(Handler handler) {
  static PyMemberDef offsets[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(Door, vectorcall), READONLY, nullptr}, {}};
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                {Py_tp_descr_get, reinterpret_cast<void*>(bind_door)},
                                {Py_tp_getattro, reinterpret_cast<void*>(door_attribute)},
                                {Py_tp_members, offsets},
                                {}};
  static PyType_Spec spec = {"finegrad._native.Door", sizeof(Door), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL |
                                 Py_TPFLAGS_METHOD_DESCRIPTOR | Py_TPFLAGS_IMMUTABLETYPE |
                                 Py_TPFLAGS_DISALLOW_INSTANTIATION,
                             slots};
  if (door_type == nullptr) {
    door_type = reinterpret_cast<PyTypeObject*>(own(PyType_FromSpec(&spec)).release().ptr());
  }
  nb::object door = own(PyType_GenericAlloc(door_type, 0));
  as_door(door.ptr()).vectorcall = call_door;
  as_door(door.ptr()).handler = handler;
  as_door(door.ptr()).original = Py_NewRef(Py_None);
  return door;
}

PyObject* unswapped(PyObject* object) noexcept {
  return Py_IS_TYPE(object, door_type) ? as_door(object).original : object;
}

void require_swappable(nb::handle object, PyTypeObject* type) {
  if (Py_IS_TYPE(object.ptr(), type)) return;
  fail("import finegrad: expected PyTorch's ", nb::repr(object).c_str(), " to be a ", type->tp_name,
       ", got a ", Py_TYPE(object.ptr())->tp_name,
       ". Install a version of PyTorch that finegrad's README names.");
}

PointerSwap class_method_swap(nb::handle method, Handler handler) {
  const auto* member = reinterpret_cast<PyMemberDescrObject*>(
      _PyType_Lookup(&PyClassMethod_Type, FINEGRAD_NAME("__func__").ptr()));
  PyObject*& function = *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(method.ptr()) +
                                                      member->d_member->offset);
  PyObject* door = make_door(handler).release().ptr();
  Py_SETREF(as_door(door).original, Py_NewRef(function));
  return pointer_swap(function, door);
}

EntrySwap::EntrySwap(nb::handle owner, nb::handle name, Handler handler)
    : owner_(nb::borrow(owner)), name_(nb::borrow(name)), door_(make_door(handler)) {
  adopt(PyDict_GetItem(entries(), name_.ptr()));
}

void EntrySwap::swap_in() {
  PyObject* entry = PyDict_GetItem(entries(), name_.ptr());
  if (entry != replaced_.ptr() && entry != door_.ptr()) adopt(entry);
  set(door_);
}

void EntrySwap::swap_out() {
  if (PyDict_GetItem(entries(), name_.ptr()) == door_.ptr()) set(replaced_);
}

void EntrySwap::adopt(PyObject* entry) {
  replaced_ = nb::borrow(entry);
  PyObject* original = entry != nullptr ? entry : _PyType_Lookup(type(), name_.ptr());
  Py_SETREF(as_door(door_.ptr()).original, Py_NewRef(original));
}

// Going round `setattr` leaves the slots of every subclass alone; they look the name up anyway.
void EntrySwap::set(nb::handle value) {
  const int failed = value ? PyDict_SetItem(entries(), name_.ptr(), value.ptr())
                           : PyDict_DelItem(entries(), name_.ptr());
  if (failed != 0) throw nb::python_error();
  if (type() != nullptr) PyType_Modified(type());
}

}  // namespace finegrad::python
