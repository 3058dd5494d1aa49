// Binary ops on a tensor and a Python operand, as operators and as functions share them.
#pragma once

#include "finegrad/ops/elementwise.h"
#include "finegrad/ops/pointwise.h"
#include "finegrad/ops/write.h"
#include "native/tensor/convert.h"

namespace finegrad::python {

inline Tensor combine(Op op, const Tensor& x, const Operand& y) {
  if (y.tensor != nullptr) return apply(op, x, *y.tensor);
  return op == Op::Pow ? power(x, y.number) : apply(op, x, y.number);
}

// `y` is the left operand.
inline Tensor combine_reflected(Op op, const Tensor& x, const Operand& y) {
  if (op == Op::Div) {
    // PyTorch's operator rounds twice in this way.
    const Tensor inverse = reciprocal(x);
    const bool is_one = y.tensor == nullptr && y.number.as<double>() == 1;
    return is_one ? inverse : combine(Op::Mul, inverse, y);
  }
  return y.tensor != nullptr ? apply(op, *y.tensor, x) : apply(op, y.number, x);
}

inline void combine_in_place(Op op, const Tensor& x, const Operand& y) {
  if (y.tensor != nullptr) return update(op, x, *y.tensor);
  update(op, x, y.number);
}

}  // namespace finegrad::python
