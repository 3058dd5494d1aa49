// Recording with lazy numbers, for code whose plan has missed on a value that left a tensor.
#pragma once

#include "native/replay/census.h"
#include "native/replay/state_guard.h"
#include "native/tensor/lazy_number.h"

namespace finegrad::python {

// While it lives, the user's functions among the bindings run in their recompiled form. That form
// does the same as the original wherever no lazy number may be made, as on other threads.
class LazyRecording {
 public:
  // Whether this code can make lazy numbers at all.
  static bool could_help(const Census& census);
  // Whether nothing within reach looks at a number's type without asking the number.
  static bool is_safe(const StateGuard& guard, const Bindings& bindings);

  LazyRecording(const Census& census, const Bindings& bindings);
  LazyRecording(const LazyRecording&) = delete;
  LazyRecording& operator=(const LazyRecording&) = delete;
  ~LazyRecording() { restore_functions(); }

  void restore_functions();

 private:
  LazyNumbers numbers_;
  std::vector<nb::object> functions_;
};

// The code that a recompiled one stands for; anything else as it is.
PyObject* original_code(PyObject* object);

}  // namespace finegrad::python
