// The inside of a lazy number, and arithmetic on it.
#pragma once

#include <cmath>

#include "finegrad/kernels/op.h"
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

// An operand or a result. Its value is undefined unless int64 or float64 arithmetic on it is
// Python's.
struct Term {
  Tensor value;
  double bound = 0;
  bool is_fixed = false;
};

Term term_of(PyObject* object);
// Undefined also where Python would raise, or its answer might not fit.
Term compute(Op op, PyObject* left, PyObject* right);
// The same for one of CPython's comparisons, such as `Py_LT`.
Term compare_terms(PyObject* left, PyObject* right, int relation);

// What recompiled code calls in place of a choice, its comparison, `int` and `float`.
void bind_lazy_calls(nb::module_& module);

}  // namespace finegrad::python
