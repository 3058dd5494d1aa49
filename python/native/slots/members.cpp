// The native tensor's methods and properties: a descriptor for each of torch.Tensor's, which runs
// the native op if there is one and PyTorch's otherwise.
//
// They all sit in the type's dictionary, with no `__getattr__` behind them, because only then does
// CPython call a method without making a bound object first.
#include <Python.h>
#include <structmember.h>

#include <array>
#include <string_view>

#include "native/ops/table.h"
#include "native/slots/slots.h"

namespace finegrad::python {
namespace {

struct Descriptor {
  PyObject ob_base;
  vectorcallfunc vectorcall;
  Member member;       // of a property, its getter
  PyObject* original;  // torch.Tensor's attribute
};

Descriptor& as_descriptor(PyObject* object) { return *reinterpret_cast<Descriptor*>(object); }

nb::handle torch_tensor_type() {
  static const nb::handle type = nb::getattr(nb::module_::import_("torch"), "Tensor").release();
  return type;
}

PyObject* call_method(PyObject* self, PyObject* const* values, size_t count, PyObject* keywords) {
  const Member& member = as_descriptor(self).member;
  return dispatch(member.op, member.function,
                  {values, static_cast<size_t>(PyVectorcall_NARGS(count)), keywords});
}

PyObject* bind_method(PyObject* self, PyObject* instance, PyObject* /*type*/) {
  return instance == nullptr ? Py_NewRef(self) : PyMethod_New(self, instance);
}

PyObject* original_attribute(PyObject* self, PyObject* name) {
  return PyObject_GetAttr(as_descriptor(self).original, name);
}

PyObject* get_property(PyObject* self, PyObject* instance, PyObject* /*type*/) {
  return instance == nullptr ? Py_NewRef(self) : as_descriptor(self).member(instance);
}

int set_property(PyObject* self, PyObject* instance, PyObject* value) {
  const nb::object function = nb::steal(PyObject_GetAttrString(
      as_descriptor(self).original, value != nullptr ? "__set__" : "__delete__"));
  if (!function) return -1;
  const Member setter{function.ptr(), find_op(function.ptr())};
  return nb::steal(value != nullptr ? setter(instance, value) : setter(instance)) ? 0 : -1;
}

PyTypeObject* descriptor_type(const char* name, unsigned flags, Slots slots) {
  slots.push_back({});
  flags |= Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION;
  PyType_Spec spec = {name, sizeof(Descriptor), 0, flags, slots.data()};
  return reinterpret_cast<PyTypeObject*>(own(PyType_FromSpec(&spec)).release().ptr());
}

PyTypeObject* method_type() {
  static PyMemberDef offsets[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(Descriptor, vectorcall), READONLY, nullptr},
      {}};
  static PyTypeObject* const type = descriptor_type(
      "finegrad._native.TensorMethod", Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR,
      {slot(Py_tp_call, PyVectorcall_Call),
       slot(Py_tp_descr_get, bind_method),
       slot(Py_tp_getattro, original_attribute),
       {Py_tp_members, offsets}});
  return type;
}

PyTypeObject* property_type() {
  static PyTypeObject* const type =
      descriptor_type("finegrad._native.TensorProperty", 0,
                      {slot(Py_tp_descr_get, get_property), slot(Py_tp_descr_set, set_property)});
  return type;
}

// What the native type holds in place of torch.Tensor's attribute.
nb::object counterpart(nb::object original) {
  const PyTypeObject* kind = Py_TYPE(original.ptr());
  const bool is_property = kind->tp_descr_set != nullptr;
  if (!is_property && (kind->tp_flags & Py_TPFLAGS_METHOD_DESCRIPTOR) == 0) return original;
  // A user's method or property is the user's code, and runs on native tensors like the rest of it.
  if (!is_pytorchs(nb::getattr(original, "fget", original))) return original;
  nb::object descriptor =
      own(PyType_GenericAlloc(is_property ? property_type() : method_type(), 0));
  PyObject* function = (is_property ? original.attr("__get__") : original).release().ptr();
  as_descriptor(descriptor.ptr()).vectorcall = call_method;
  as_descriptor(descriptor.ptr()).member = {function, find_op(function)};
  as_descriptor(descriptor.ptr()).original = original.release().ptr();
  return descriptor;
}

// Of the special names, those that have no slot and do not describe the class itself.
bool is_mirrored(std::string_view name) {
  constexpr std::string_view kSpecial[] = {
      "__array__", "__array_priority__", "__array_wrap__",    "__complex__", "__deepcopy__",
      "__div__",   "__dlpack__",         "__dlpack_device__", "__format__",  "__idiv__",
      "__rdiv__",  "__reduce_ex__",      "__reversed__"};
  return !name.starts_with("__") || std::ranges::find(kSpecial, name) != std::end(kSpecial);
}

// The very same objects, in the same order.
bool has_same_entries(PyObject* a, PyObject* b) {
  if (PyDict_GET_SIZE(a) != PyDict_GET_SIZE(b)) return false;
  std::array<Py_ssize_t, 2> at{};
  std::array<PyObject*, 2> left{};
  std::array<PyObject*, 2> right{};
  while (PyDict_Next(a, &at[0], &left[0], &left[1]) != 0) {
    PyDict_Next(b, &at[1], &right[0], &right[1]);
    if (left != right) return false;
  }
  return true;
}

nb::dict mirrored_attributes() {
  nb::dict found;
  for (const nb::handle base : nb::getattr(torch_tensor_type(), "__mro__")) {
    const auto own = nb::cast<nb::dict>(nb::getattr(base, "__dict__").attr("copy")());
    for (const auto [name, value] : own) {
      if (is_mirrored(nb::str(name).c_str()) && !found.contains(name)) found[name] = value;
    }
  }
  return found;
}

}  // namespace

Member Member::named(const char* name) {
  PyObject* function = nb::getattr(torch_tensor_type(), name).release().ptr();
  return {function, find_op(function)};
}

void mirror_tensor_members() {
  // Its base is written in C, and cannot be patched.
  PyObject* entries = reinterpret_cast<PyTypeObject*>(torch_tensor_type().ptr())->tp_dict;
  static nb::dict& seen = *new nb::dict;
  if (has_same_entries(entries, seen.ptr())) return;
  static nb::dict& before = *new nb::dict;
  const nb::dict now = mirrored_attributes();
  const nb::handle native(reinterpret_cast<PyObject*>(native_tensor_type));
  for (const auto [name, original] : before) {
    if (!now.contains(name)) nb::delattr(native, name);
  }
  for (const auto [name, original] : now) {
    if (PyDict_GetItem(before.ptr(), name.ptr()) == original.ptr()) continue;
    nb::setattr(native, name, counterpart(nb::borrow(original)));
  }
  before = now;
  seen = nb::steal<nb::dict>(own(PyDict_Copy(entries)).release());
}

}  // namespace finegrad::python
