// The parts from which the types of native tensors and lazy numbers are put together.
#pragma once

#include <vector>

#include "finegrad/trace/tracing.h"
#include "native/call/call.h"
#include "native/call/placed_ops.h"
#include "native/tensor/lazy_number.h"

namespace finegrad::python {

using Slots = std::vector<PyType_Slot>;

template <class F>
PyType_Slot slot(int id, F* function) {
  return {id, reinterpret_cast<void*>(function)};
}

// Arithmetic, comparisons, and conversions to Python's numbers.
void add_number_slots(Slots& slots);
// Subscripts, length and iteration.
void add_mapping_slots(Slots& slots);

// Needs the table of ops.
void create_native_tensor_type(nb::module_& module);
// Creates the types of lazy numbers, and binds what recompiled code calls.
void bind_lazy_numbers(nb::module_& module);

// An attribute of torch.Tensor, and its native op if it has one.
struct Member {
  PyObject* function = nullptr;
  const NativeOp* op = nullptr;

  static Member named(const char* name);

  template <class... Objects>
  PyObject* operator()(Objects... objects) const noexcept {
    PyObject* const values[] = {objects...};
    return dispatch(op, function, {values, sizeof...(objects), nullptr});
  }
};

// The tensor in a native object whose call is still running; null for anything else.
inline const Tensor* live(PyObject* object) {
  if (!is_native(object)) return nullptr;
  const Tensor& value = as_native(object)->value;
  return value.defined() ? &value : nullptr;
}

// Runs a slot's short way to its result. Null if that gives none or throws: the slot then takes the
// long way, through `dispatch`, which deals with every other case and reports the errors.
template <class F>
[[gnu::always_inline]] inline PyObject* attempt(const F& shortcut) noexcept {
  try {
    if (is_tracing()) [[unlikely]] {
      if (LazyNumbers::exist()) return nullptr;
      mark_site();
    }
    return may_run_natively() && mixed_calls == 0 ? shortcut() : nullptr;
  } catch (const std::exception&) {
    return nullptr;
  }
}

}  // namespace finegrad::python
