#include "finegrad/ops/derivatives.h"

#include "finegrad/ops/elementwise.h"

// The table's derivative columns are expanded twice, each time over a type with its own arithmetic.
#define FINEGRAD_OPERATORS(DEFINE) \
  DEFINE(Add, operator+)           \
  DEFINE(Sub, operator-)           \
  DEFINE(Mul, operator*)           \
  DEFINE(Div, operator/)           \
  DEFINE(Equal, operator==)        \
  DEFINE(NotEqual, operator!=)     \
  DEFINE(Less, operator<)          \
  DEFINE(LessEqual, operator<=)    \
  DEFINE(Greater, operator>)       \
  DEFINE(GreaterEqual, operator>=) \
  DEFINE(BitwiseAnd, operator&)    \
  DEFINE(BitwiseOr, operator|)

namespace finegrad {
namespace reading {
namespace {

// An expression stands for the set of names in it.
struct Term {
  constexpr Term(double /*number*/) {}
  constexpr Term(uint8_t first, uint8_t second) : bits(first | second) {}
  uint8_t bits = 0;
};

#define FINEGRAD_UNARY(Enum, name, ...) \
  [[maybe_unused]] constexpr Term name(Term a) { return a; }
#define FINEGRAD_JOIN(Enum, name) \
  [[maybe_unused]] constexpr Term name(Term a, Term b) { return {a.bits, b.bits}; }
#define FINEGRAD_BINARY(Enum, name, ...) FINEGRAD_JOIN(Enum, name)
#include "finegrad/kernels/op_table.inc"
FINEGRAD_OPERATORS(FINEGRAD_JOIN)
constexpr Term operator-(Term a) { return a; }
constexpr Term where(Term a, Term b, Term c) { return a + b + c; }

constexpr Term x{Reads::kX, 0}, y{Reads::kY, 0}, r{Reads::kResult, 0}, g{Reads::kGrad, 0};
constexpr Term kZero = 0, kNone{Reads::kNoGradient, 0};

constexpr std::array<std::array<uint8_t, 2>, kOpCount> kTable = {{
    {},  // Copy and Where have rules of their own
    {},
#define FINEGRAD_UNARY(Enum, name, domain, value, dx) {Term(dx).bits, 0},
#define FINEGRAD_BINARY(Enum, name, domain, value, dx, dy) {Term(dx).bits, Term(dy).bits},
#include "finegrad/kernels/op_table.inc"
}};

}  // namespace
}  // namespace reading

namespace recording {
namespace {

// A tensor, or a number if that is undefined.
struct Term {
  Term(double value) : number(value) {}
  Term(Tensor value) : tensor(std::move(value)) {}
  Tensor tensor;
  double number = 0;
};

[[gnu::noinline]] Term run(Op op, const Term& a) { return apply(op, a.tensor); }

[[gnu::noinline]] Term run(Op op, const Term& a, const Term& b) {
  if (!a.tensor.defined()) return apply(op, a.number, b.tensor);
  return b.tensor.defined() ? apply(op, a.tensor, b.tensor) : apply(op, a.tensor, b.number);
}

#define FINEGRAD_UNARY(Enum, name, ...) \
  [[maybe_unused]] Term name(const Term& a) { return run(Op::Enum, a); }
#define FINEGRAD_RUN(Enum, name) \
  [[maybe_unused]] Term name(const Term& a, const Term& b) { return run(Op::Enum, a, b); }
#define FINEGRAD_BINARY(Enum, name, ...) FINEGRAD_RUN(Enum, name)
#include "finegrad/kernels/op_table.inc"
FINEGRAD_OPERATORS(FINEGRAD_RUN)
Term operator-(const Term& a) { return run(Op::Neg, a); }

Term where(const Term& condition, const Term& a, const Term& b) {
  if (a.tensor.defined() && b.tensor.defined()) {
    return finegrad::where(condition.tensor, a.tensor, b.tensor);
  }
  if (a.tensor.defined()) return finegrad::where(condition.tensor, a.tensor, b.number);
  if (b.tensor.defined()) return finegrad::where(condition.tensor, a.number, b.tensor);
  // Float64 holds either number exactly; the gradient is narrowed when it is added.
  return finegrad::where(condition.tensor, to(condition.tensor, DType::Float64) * a.number,
                         b.number);
}

constexpr double kZero = 0, kNone = 0;

using Formula = Term (*)(const Term& g, const Term& x, const Term& y, const Term& r);
#define FINEGRAD_FORMULA(expression)                                 \
  []([[maybe_unused]] const Term& g, [[maybe_unused]] const Term& x, \
     [[maybe_unused]] const Term& y,                                 \
     [[maybe_unused]] const Term& r) -> Term { return expression; }

constexpr Formula kTable[kOpCount][2] = {
    {},
    {},
#define FINEGRAD_UNARY(Enum, name, domain, value, dx) {FINEGRAD_FORMULA(dx), nullptr},
#define FINEGRAD_BINARY(Enum, name, domain, value, dx, dy) \
  {FINEGRAD_FORMULA(dx), FINEGRAD_FORMULA(dy)},
#include "finegrad/kernels/op_table.inc"
};

}  // namespace
}  // namespace recording

constinit const std::array<std::array<uint8_t, 2>, kOpCount> kDerivativeReads = reading::kTable;

Tensor derivative(Op op, int operand, const Tensor& grad, const Tensor& x, const Tensor& y,
                  const Tensor& result) {
  return recording::kTable[static_cast<int>(op)][operand](grad, x, y, result).tensor;
}

}  // namespace finegrad
