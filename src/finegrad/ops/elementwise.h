// Elementwise ops, with PyTorch's broadcasting and type promotion: a function for each row of the
// op table, and the operators.
#pragma once

#include <concepts>
#include <span>

#include "finegrad/tape/tensor.h"

namespace finegrad {

Tensor apply(Op op, const Tensor& x);
Tensor apply(Op op, const Tensor& x, const Tensor& y);
Tensor apply(Op op, const Tensor& x, Scalar y);
Tensor apply(Op op, Scalar x, const Tensor& y);

constexpr bool is_whole_division(Op op) {
  return op == Op::FloorDivide || op == Op::TruncDivide || op == Op::Remainder || op == Op::Fmod;
}
// For those ops: throws if both operands are integers and `y` holds a zero. `apply` gives 0 there.
void check_divisor(Op op, const Tensor& x, const Tensor& y);
void check_divisor(Op op, const Tensor& x, Scalar y);
void check_divisor(Op op, Scalar x, const Tensor& y);

// The dtype in which two operands meet.
DType result_type(const Tensor& x, const Tensor& y);
DType result_type(const Tensor& x, Scalar y);

// `x` itself if it has that dtype already.
Tensor to(const Tensor& x, DType dtype);
Tensor clone(const Tensor& x);
// `x` itself if it is contiguous already.
Tensor contiguous(const Tensor& x);

Tensor where(const Tensor& condition, const Tensor& x, const Tensor& y);
Tensor where(const Tensor& condition, const Tensor& x, Scalar y);
Tensor where(const Tensor& condition, Scalar x, const Tensor& y);

template <class T>
concept TensorLike = std::derived_from<T, Tensor>;
template <class T>
concept OperandLike = TensorLike<T> || std::is_arithmetic_v<T> || std::same_as<T, Scalar>;
// Two tensors, or a tensor and a number.
template <class X, class Y>
concept OperandPair = OperandLike<X> && OperandLike<Y> && (TensorLike<X> || TensorLike<Y>);

// Inlined, so that a trace can tell the caller's lines apart by return address.
#define FINEGRAD_UNARY(Enum, name, ...) \
  [[gnu::always_inline]] inline Tensor name(const Tensor& x) { return apply(Op::Enum, x); }
#define FINEGRAD_FUNCTION(Enum, name)                                         \
  template <class X, class Y>                                                 \
    requires OperandPair<X, Y>                                                \
  __attribute__((always_inline)) inline Tensor name(const X& x, const Y& y) { \
    if constexpr (is_whole_division(Op::Enum)) check_divisor(Op::Enum, x, y); \
    return apply(Op::Enum, x, y);                                             \
  }
#define FINEGRAD_BINARY(Enum, name, ...) FINEGRAD_FUNCTION(Enum, name)
#include "finegrad/kernels/op_table.inc"

FINEGRAD_FUNCTION(Add, operator+)
FINEGRAD_FUNCTION(Sub, operator-)
FINEGRAD_FUNCTION(Mul, operator*)
FINEGRAD_FUNCTION(Div, operator/)
FINEGRAD_FUNCTION(Equal, operator==)
FINEGRAD_FUNCTION(NotEqual, operator!=)
FINEGRAD_FUNCTION(Less, operator<)
FINEGRAD_FUNCTION(LessEqual, operator<=)
FINEGRAD_FUNCTION(Greater, operator>)
FINEGRAD_FUNCTION(GreaterEqual, operator>=)
FINEGRAD_FUNCTION(BitwiseAnd, operator&)
FINEGRAD_FUNCTION(BitwiseOr, operator|)
FINEGRAD_FUNCTION(BitwiseXor, operator^)
#undef FINEGRAD_FUNCTION

inline Tensor operator-(const Tensor& x) { return neg(x); }
inline Tensor operator~(const Tensor& x) { return bitwise_not(x); }

}  // namespace finegrad
