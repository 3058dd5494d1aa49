// The rows of the elementwise ops. Each row of the core's table is bound under its own name; the
// functions below say where PyTorch has more names, or other rules, for one.
#include <numbers>

#include "finegrad/ops/compose.h"
#include "finegrad/ops/gamma.h"
#include "finegrad/ops/pointwise.h"
#include "native/ops/arithmetic.h"
#include "native/ops/signature.h"
#include "native/ops/table.h"

namespace finegrad::python {
namespace {

struct Spelling {
  Op op;
  std::string_view aliases;
  std::string_view symbol = {};  // "add" for __add__, __radd__ and __iadd__
};

constexpr Spelling kSpellings[] = {
    {Op::Neg, "negative .__neg__"},
    {Op::Abs, "absolute .__abs__"},
    {Op::Sign, "sgn"},
    {Op::Trunc, "fix"},
    {Op::Asin, "arcsin"},
    {Op::Acos, "arccos"},
    {Op::Atan, "arctan"},
    {Op::Asinh, "arcsinh"},
    {Op::Acosh, "arccosh"},
    {Op::Atanh, "arctanh"},
    {Op::Atan2, "arctan2"},
    {Op::Exp2, "special.exp2"},
    {Op::Expm1, "special.expm1"},
    {Op::Log1p, "special.log1p"},
    {Op::Erf, "special.erf"},
    {Op::Erfc, "special.erfc"},
    {Op::Xlogy, "special.xlogy"},
    {Op::Tanh, "F.tanh"},
    {Op::Sigmoid, "special.expit F.sigmoid"},
    {Op::BitwiseNot, ".__invert__"},
    {Op::Add, "", "add"},
    {Op::Sub, "subtract", "sub"},
    {Op::Mul, "multiply", "mul"},
    {Op::Div, "divide true_divide .__div__", "truediv"},
    {Op::FloorDivide, "", "floordiv"},
    {Op::Remainder, "", "mod"},
    {Op::Pow, "", "pow"},
    {Op::Equal, ".__eq__"},
    {Op::NotEqual, "not_equal .__ne__"},
    {Op::Less, "less .__lt__"},
    {Op::LessEqual, "less_equal .__le__"},
    {Op::Greater, "greater .__gt__"},
    {Op::GreaterEqual, "greater_equal .__ge__"},
    {Op::BitwiseAnd, "", "and"},
    {Op::BitwiseOr, "", "or"},
    {Op::BitwiseXor, "", "xor"},
};

// Binary ops for which PyTorch takes a number. For any other it is left to PyTorch to say.
constexpr Op kTakeNumbers[] = {Op::Add,         Op::Sub,       Op::Mul,       Op::Div,
                               Op::FloorDivide, Op::Remainder, Op::Fmod,      Op::Pow,
                               Op::Xlogy,       Op::Copysign,  Op::Equal,     Op::NotEqual,
                               Op::Less,        Op::LessEqual, Op::Greater,   Op::GreaterEqual,
                               Op::BitwiseAnd,  Op::BitwiseOr, Op::BitwiseXor};
// Ops for which PyTorch refuses integers.
constexpr Op kOnlyFloats[] = {Op::Frac, Op::Hypot, Op::LogAddExp};

constexpr bool is_among(Op op, std::span<const Op> ops) {
  return std::find(ops.begin(), ops.end(), op) != ops.end();
}

struct Names {
  std::string plain;
  std::string in_place;
  std::string reflected;
};

Names names_of(Op op) {
  const auto* found = std::ranges::find(kSpellings, op, &Spelling::op);
  const Spelling spelling = found != std::end(kSpellings) ? *found : Spelling{op, ""};
  Names names;
  names.plain = std::string(info(op).name) + " " + std::string(spelling.aliases);
  for (const std::string_view name : split_text(names.plain, ' ')) {
    if (name.find('.') == std::string_view::npos) names.in_place += " ." + std::string(name) + "_";
  }
  if (!spelling.symbol.empty()) {
    const std::string ending = std::string(spelling.symbol) + "__";
    names.plain += " .__" + ending;
    names.in_place += " .__i" + ending;
    names.reflected = ".__r" + ending;
  }
  return names;
}

template <Op kOp>
void def_unary() {
  const Names names = names_of(kOp);
  def(names.plain, "input", [](In x) {
    if constexpr (is_among(kOp, kOnlyFloats)) expect_floating(info(kOp).name, x);
    return apply(kOp, x);
  });
  def(names.in_place, "self", [](In x) { update(kOp, x); });
}

template <Op kOp>
void def_binary() {
  const Names names = names_of(kOp);
  if constexpr (kOp == Op::ClampMin || kOp == Op::ClampMax) {
    return;
  } else if constexpr (!is_among(kOp, kTakeNumbers)) {
    def(names.plain, "input, other", [](In x, In y) {
      if constexpr (is_among(kOp, kOnlyFloats)) expect_floating(info(kOp).name, x);
      return apply(kOp, x, y);
    });
    def(names.in_place, "self, other", [](In x, In y) { update(kOp, x, y); });
  } else {
    const std::string other = kOp == Op::Pow ? ", exponent" : ", other";
    def(names.plain, "input" + other, [](In x, Operand y) { return combine(kOp, x, y); });
    def(names.in_place, "self" + other, [](In x, Operand y) {
      // PyTorch gives the operands of a comparison in place a gradient of zeros.
      if (info(kOp).domain == Domain::Test && y.tensor != nullptr) {
        expect(!y.tensor->requires_grad(), info(kOp).name, "an operand without gradient",
               "one with");
      }
      combine_in_place(kOp, x, y);
    });
    if (names.reflected.empty()) return;
    def(names.reflected, "self, other",
        [](In x, Operand y) { return combine_reflected(kOp, x, y); });
    def("torch." + std::string(info(kOp).name), "input" + other,
        [](Scalar x, In y) { return combine_number(kOp, x, y); });
  }
}

template <Op kOp>
Tensor with_alpha(In x, In y, Scalar alpha) {
  const DType dtype = result_type(x, y);
  expect(x.dtype() != DType::Bool && y.dtype() != DType::Bool, info(kOp).name, "numbers", "bool");
  return apply(kOp, to(x, dtype), scaled(info(kOp).name, to(y, dtype), alpha));
}

Tensor divide(In x, Operand y, std::optional<std::string_view> rounding) {
  if (!rounding) return combine(Op::Div, x, y);
  expect(rounding == "floor" || rounding == "trunc", "div", "'floor' or 'trunc'", *rounding);
  return combine(rounding == "floor" ? Op::FloorDivide : Op::TruncDivide, x, y);
}

Tensor choose(In condition, Operand x, Operand y) {
  if (x.tensor != nullptr && y.tensor != nullptr) return where(condition, *x.tensor, *y.tensor);
  const auto fitted = [](Scalar number, In other) {
    checked("where", number, result_type(other, number));
    return number;
  };
  if (x.tensor != nullptr) return where(condition, *x.tensor, fitted(y.number, *x.tensor));
  if (y.tensor != nullptr) return where(condition, fitted(x.number, *y.tensor), *y.tensor);
  const DType widest = std::max(x.number.dtype(), y.number.dtype());
  const DType dtype = is_floating(widest) ? modes.default_float : widest;
  return where(condition, constant(checked("where", x.number, dtype), dtype),
               checked("where", y.number, dtype));
}

void def_composed() {
  constexpr Trait kWrites = Trait::HasInPlace;
  using Bound = std::optional<double>;
  def("add", "input, other, *, alpha", with_alpha<Op::Add>, kWrites);
  def("sub subtract", "input, other, *, alpha", with_alpha<Op::Sub>, kWrites);
  def("div divide", "input, other, *, rounding_mode", divide, kWrites);
  def("torch.rsub", "input, other",
      [](In x, Operand y) { return combine_reflected(Op::Sub, x, y); });
  def(
      "positive .__pos__", "input", [](In x) { return x.dtype() == DType::Bool ? Tensor() : x; },
      Trait::MayReturnSelf);
  const std::string_view closeness = "input, other, rtol=1e-5, atol=1e-8, ~equal_nan=False";
  def("isclose", closeness, isclose);
  def("allclose", closeness, [](In x, In y, double relative, double absolute) {
    return static_cast<bool>(all(isclose(x, y, relative, absolute)));
  });
  def("lgamma special.gammaln", "input", [](In x) { return lgamma(x); });
  def("deg2rad", "input", [](In x) { return x * (std::numbers::pi / 180); });
  def("rad2deg", "input", [](In x) { return x * (180 / std::numbers::pi); });
  def("torch.where", "condition, input, other", choose);
  def(".where", "self, condition, other",
      [](In x, In condition, Operand y) { return choose(condition, {&x}, y); });

  def("clamp clip", "input, min=None, max=None", clamp, kWrites);
  def(
      "clamp clip", "input, min=None, max=None",
      [](In x, const OptionalTensor& low, const OptionalTensor& high) {
        return clamp_between(x, low, high);
      },
      kWrites);
  def("clamp_min", "input, min", [](In x, Scalar low) { return clamp(x, low, {}); }, kWrites);
  def("clamp_min", "input, min", [](In x, In low) { return clamp_min(x, low); }, kWrites);
  def("clamp_max", "input, max", [](In x, Scalar high) { return clamp(x, {}, high); }, kWrites);
  def("clamp_max", "input, max", [](In x, In high) { return clamp_max(x, high); }, kWrites);

  def("lerp", "input, end, weight", [](In a, In b, double w) { return lerp(a, b, w); }, kWrites);
  def("lerp", "input, end, weight", [](In a, In b, In w) { return lerp(a, b, w); }, kWrites);
  def("addcmul", "input, tensor1, tensor2, *, value=1", addcmul, kWrites);
  def("addcdiv", "input, tensor1, tensor2, *, value=1", addcdiv, kWrites);
  def(
      "masked_fill", "input, mask, value",
      [](In x, In mask, Operand value) {
        return value.tensor != nullptr ? masked_fill(x, mask, *value.tensor)
                                       : masked_fill(x, mask, value.number);
      },
      kWrites);
  def(
      "nan_to_num", "input, nan=None, posinf=None, neginf=None",
      [](In x, Bound nan, Bound high, Bound low) {
        return nan_to_num(x, nan.value_or(0), high, low);
      },
      kWrites);
}

}  // namespace

void def_elementwise() {
#define FINEGRAD_UNARY(Enum, ...) def_unary<Op::Enum>();
#define FINEGRAD_BINARY(Enum, ...) def_binary<Op::Enum>();
#include "finegrad/kernels/op_table.inc"
  def_composed();
}

}  // namespace finegrad::python
