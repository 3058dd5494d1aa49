// The inside of a lazy number.
#pragma once

#include <cmath>

#include "native/tensor/lazy_number.h"

namespace finegrad::python {

// Larger than an int of 64 bits and than a float, and from the same allocator.
struct LazyNumber {
  static constexpr double kUnknown = INFINITY;

  PyObject ob_base;
  Tensor value;
  double bound;  // on an int's magnitude, in any replay
  LazyNumbers* scope;

  static LazyNumber& of(PyObject* object) { return *reinterpret_cast<LazyNumber*>(object); }
  static nb::object make(Tensor value, double bound);

  bool is_in_trace() const { return scope == LazyNumbers::current && scope->is_open(); }
  // Leaves only its memory.
  void end();
  void become_real();
  void settle();
};

}  // namespace finegrad::python
