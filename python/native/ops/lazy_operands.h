// Lazy numbers among the arguments of an op.
#pragma once

#include <vector>

#include "finegrad/tape/tensor.h"
#include "native/ops/ops.h"

namespace finegrad::python {

// The same arguments without lazy numbers. Where the op would make a tensor of a number anyway, it
// gets the number's tensor, and a replay is free to compute another value. All others are settled.
class LazyOperands {
 public:
  LazyOperands(const NativeOp* op, const Arguments& arguments);

  Arguments arguments() const { return {values_.data(), count_, keywords_}; }

 private:
  void lift_operand();
  void lift_value();
  void replace(size_t position, nb::object value);

  std::vector<PyObject*> values_;
  size_t count_;
  PyObject* keywords_;
  std::vector<nb::object> made_;
};

}  // namespace finegrad::python
