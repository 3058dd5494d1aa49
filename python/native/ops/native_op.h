// What the op table holds for one of PyTorch's callables.
#pragma once

#include <string>
#include <vector>

#include "native/ops/signature.h"
#include "native/ops/table.h"

namespace finegrad::python {

struct Row {
  Signature signature;
  Body body;
  Trait trait;
  // Where the signature puts these two parameters; -1 if it lacks them.
  int requires_grad;
  int inplace;
  PyObject* named_tuple;  // the type for the results, or null
};

struct NativeOp {
  std::string name;    // without its module
  bool is_arithmetic;  // of two operands, one of which may be a lazy number
  std::vector<Row> rows;
};

}  // namespace finegrad::python
