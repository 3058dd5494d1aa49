// The native tensor's subscripts, length and iteration.
//
// The type has no `sq_item`: PyTorch would take it for a sequence of numbers, even when 0-d.
#include "native/ops/subscript.h"
#include "native/slots/slots.h"
#include "native/tensor/convert.h"

namespace finegrad::python {
namespace {

struct Members {
  Member get_item, set_item, delete_item, length, iterate, contains;
};
Members members;

PyObject* get_subscript(PyObject* self, PyObject* key) {
  PyObject* result = attempt([&]() -> PyObject* {
    const Tensor* x = live(self);
    if (x == nullptr) return nullptr;
    Tensor picked = get_item(*x, key);
    return picked.defined() ? wrap(std::move(picked)) : nullptr;
  });
  return result != nullptr ? result : members.get_item(self, key);
}

int set_subscript(PyObject* self, PyObject* key, PyObject* value) {
  if (value == nullptr) return nb::steal(members.delete_item(self, key)) ? 0 : -1;
  const PyObject* done = attempt([&]() -> PyObject* {
    const Tensor* x = live(self);
    Operand values;
    return x != nullptr && parse(value, values) && set_item(*x, key, values) ? self : nullptr;
  });
  return done != nullptr || nb::steal(members.set_item(self, key, value)) ? 0 : -1;
}

Py_ssize_t length(PyObject* self) {
  if (const Tensor* x = live(self); x != nullptr && x->rank() > 0) return x->shape()[0];
  const nb::object count = nb::steal(members.length(self));
  return count ? PyLong_AsSsize_t(count.ptr()) : -1;
}

PyObject* iterate(PyObject* self) { return members.iterate(self); }

int contains(PyObject* self, PyObject* element) {
  const nb::object found = nb::steal(members.contains(self, element));
  return found ? PyObject_IsTrue(found.ptr()) : -1;
}

}  // namespace

void add_mapping_slots(Slots& slots) {
  members = {Member::named("__getitem__"), Member::named("__setitem__"),
             Member::named("__delitem__"), Member::named("__len__"),
             Member::named("__iter__"),    Member::named("__contains__")};
  slots.insert(slots.end(), {slot(Py_mp_subscript, get_subscript),
                             slot(Py_mp_ass_subscript, set_subscript), slot(Py_mp_length, length),
                             slot(Py_tp_iter, iterate), slot(Py_sq_contains, contains)});
}

}  // namespace finegrad::python
