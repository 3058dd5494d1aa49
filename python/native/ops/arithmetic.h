// Binary ops on a tensor and a Python operand, as operators and as functions share them.
#pragma once

#include "finegrad/ops/elementwise.h"
#include "finegrad/ops/write.h"
#include "native/tensor/convert.h"

namespace finegrad::python {

// By CPython's numbers for its comparisons, from `Py_LT` on.
inline constexpr Op kRelations[] = {Op::Less,     Op::LessEqual, Op::Equal,
                                    Op::NotEqual, Op::Greater,   Op::GreaterEqual};

// Throws for the operands that PyTorch refuses though the core has an answer for them: bool in a
// subtraction, an integer divisor of zero, and a negative power of integers. One is a tensor.
void check_operands(Op op, const Operand& x, const Operand& y);

inline void check_if_needed(Op op, const Operand& x, const Operand& y) {
  const bool subtracts_bool =
      op == Op::Sub && (x.dtype() == DType::Bool || y.dtype() == DType::Bool);
  if (subtracts_bool || op == Op::Pow || is_whole_division(op)) check_operands(op, x, y);
}

inline Tensor combine(Op op, const Tensor& x, const Operand& y) {
  check_if_needed(op, {&x}, y);
  return y.tensor != nullptr ? apply(op, x, *y.tensor) : apply(op, x, y.number);
}

inline Tensor combine_number(Op op, Scalar x, const Tensor& y) {
  check_if_needed(op, {nullptr, x}, {&y});
  return apply(op, x, y);
}

// `y` is the left operand.
inline Tensor combine_reflected(Op op, const Tensor& x, const Operand& y) {
  if (op == Op::Div) {
    // PyTorch's operator rounds twice in this way.
    const Tensor inverse = reciprocal(x);
    const bool is_one = y.tensor == nullptr && y.number.as<double>() == 1;
    return is_one ? inverse : combine(Op::Mul, inverse, y);
  }
  return y.tensor != nullptr ? combine(op, *y.tensor, {&x}) : combine_number(op, y.number, x);
}

inline void combine_in_place(Op op, const Tensor& x, const Operand& y) {
  check_if_needed(op, {&x}, y);
  if (y.tensor != nullptr) return update(op, x, *y.tensor);
  update(op, x, y.number);
}

}  // namespace finegrad::python
