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
  // It does nothing if something within reach could tell a lazy number from a real one.
  LazyRecording(bool wanted, const Census& census, const StateGuard& guard,
                const Bindings& bindings);
  LazyRecording(const LazyRecording&) = delete;
  LazyRecording& operator=(const LazyRecording&) = delete;
  ~LazyRecording() { restore_functions(); }

  void restore_functions();
  // Before the trace is taken away.
  void end_numbers() { numbers_.reset(); }

 private:
  std::optional<LazyNumbers> numbers_;
  std::vector<nb::object> functions_;
};

void load_recompiler(nb::handle native);

// The code that a recompiled one stands for; anything else as it is.
PyObject* original_code(PyObject* object);

}  // namespace finegrad::python
