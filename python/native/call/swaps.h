// The two ways of swapping something of PyTorch's for a while: an entry, or a pointer.
#pragma once

#include "native/call/call.h"
#include "native/tensor/python_api.h"

namespace finegrad::python {

using Handler = nb::object (*)(nb::handle original, const Arguments& arguments);

// Runs `function` natively if finegrad has it, and as a fallback otherwise.
inline nb::object route(PyObject* function, const Arguments& arguments) {
  return own(dispatch(find_op(function), function, arguments));
}

// A callable that runs `handler`, and binds to an instance as a Python function does.
nb::object make_door(Handler handler);

// An entry of a module's or a class's dictionary.
class EntrySwap {
 public:
  EntrySwap(nb::handle owner, nb::handle name, Handler handler);

  void swap_in();
  // Whatever the body has put there meanwhile stays.
  void swap_out();

 private:
  PyTypeObject* type() const { return PyType_Check(owner_.ptr()) ? as_type(owner_) : nullptr; }
  PyObject* entries() const { return type() ? type()->tp_dict : PyModule_GetDict(owner_.ptr()); }
  void adopt(PyObject* entry);
  void set(nb::handle value);

  nb::object owner_, name_, door_;
  nb::object replaced_;  // null if the class inherits the name
};

// Throws unless PyTorch's object is of the type whose structure a swap is about to change.
void require_swappable(nb::handle object, PyTypeObject* type);

// A pointer in one of CPython's structures.
struct PointerSwap {
  void** place;
  void* replacement;
  void* replaced;
};

template <class F>
PointerSwap pointer_swap(F*& place, F* replacement) {
  return {reinterpret_cast<void**>(&place), reinterpret_cast<void*>(replacement),
          reinterpret_cast<void*>(place)};
}

// Puts a door in the place of the function inside a `classmethod`.
PointerSwap class_method_swap(nb::handle method, Handler handler);

}  // namespace finegrad::python
