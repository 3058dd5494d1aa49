// Python's arithmetic on lazy numbers.
#pragma once

#include "finegrad/kernels/op.h"
#include "native/tensor/lazy_object.h"

namespace finegrad::python {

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
