// Each elementwise op as the PyTorch op that has its values and its derivatives.
#include <map>
#include <numeric>

#include "finegrad/export/terms.h"

namespace finegrad::exporting {
namespace {

struct Spelling {
  std::string target;
  uint8_t numbers = 0;  // bit i: operand i may be a Python number, if another is a tensor
  const char* rounding = nullptr;
};

constexpr uint8_t kEither = 3, kSecond = 2;

Spelling spelling_of(Op op) {
  static const std::map<Op, Spelling> kSpecial = {
      {Op::Add, {"operator.add", kEither}},
      {Op::Sub, {"operator.sub", kEither}},
      {Op::Mul, {"operator.mul", kEither}},
      {Op::Div, {"operator.truediv", kEither}},
      {Op::Neg, {"operator.neg"}},
      {Op::Equal, {"operator.eq", kSecond}},
      {Op::NotEqual, {"operator.ne", kSecond}},
      {Op::Less, {"operator.lt", kSecond}},
      {Op::LessEqual, {"operator.le", kSecond}},
      {Op::Greater, {"operator.gt", kSecond}},
      {Op::GreaterEqual, {"operator.ge", kSecond}},
      {Op::BitwiseAnd, {"operator.and_", kSecond}},
      {Op::BitwiseOr, {"operator.or_", kSecond}},
      {Op::BitwiseXor, {"operator.xor", kSecond}},
      {Op::FloorDivide, {"torch.div", kSecond, "floor"}},
      {Op::TruncDivide, {"torch.div", kSecond, "trunc"}},
      {Op::Remainder, {"torch.remainder", kSecond}},
      {Op::Pow, {"torch.pow", kSecond}},
      {Op::ClampMin, {"torch.clamp_min", kSecond}},
      {Op::ClampMax, {"torch.clamp_max", kSecond}},
      {Op::LogSigmoid, {"torch.nn.functional.logsigmoid"}},
      {Op::Softplus, {"torch.nn.functional.softplus"}},
      {Op::Silu, {"torch.nn.functional.silu"}},
      {Op::Gelu, {"torch.nn.functional.gelu"}},
      {Op::LeakyRelu, {"torch.nn.functional.leaky_relu", kSecond}},
      {Op::Elu, {"torch.nn.functional.elu", kSecond}},
  };
  const auto special = kSpecial.find(op);
  return special != kSpecial.end() ? special->second
                                   : Spelling{"torch." + std::string(info(op).name)};
}

// Writes formulas over terms of one dtype and rank.
class Formula {
 public:
  Formula(Writer& out, const Term& model) : out_(out), model_(model) {}

  Term number(double value) const { return Term::number(value, model_.dtype, model_.shape.size()); }
  Term operator()(Op op, std::vector<Term> operands) const {
    return apply(out_, op, std::move(operands),
                 info(op).domain == Domain::Test ? DType::Bool : model_.dtype);
  }

 private:
  Writer& out_;
  const Term& model_;
};

// The ops that PyTorch lacks, or has only for a number as the second operand.
std::optional<Term> compose(Writer& out, Op op, const std::vector<Term>& operands) {
  const Term& x = operands[0];
  const Term& y = operands.back();
  const Formula f(out, x);
  if (op == Op::NormRoot) {
    const Term is_zero = f(Op::Equal, {x, f.number(0)});
    const Term root = f(Op::Sqrt, {f(Op::Where, {is_zero, f.number(1), x})});
    return f(Op::Where, {is_zero, f.number(0), root});
  }
  if (op == Op::Huber) {
    const Term size = f(Op::Abs, {x});
    const Term far = f(Op::Mul, {y, f(Op::Sub, {size, f(Op::Mul, {y, f.number(0.5)})})});
    const Term near = f(Op::Mul, {f(Op::Mul, {x, f.number(0.5)}), x});
    return f(Op::Where, {f(Op::GreaterEqual, {size, y}), far, near});
  }
  if ((op != Op::LeakyRelu && op != Op::Elu) || y.is_number()) return {};
  const Term below = op == Op::Elu ? f(Op::Expm1, {f(Op::ClampMax, {x, f.number(0)})}) : x;
  return f(Op::Where, {f(Op::Greater, {x, f.number(0)}), x, f(Op::Mul, {below, y})});
}

// Integer arithmetic on constants, so that an index made of them is a fixed place.
std::optional<Term> fold(Op op, const std::vector<Term>& operands, DType to) {
  const auto is_integers = [](const Term& x) { return x.is_constant() && is_integer(x.dtype); };
  if (to != DType::Int64 || !std::ranges::all_of(operands, is_integers)) return {};
  if (op == Op::Copy) return Term::constant({operands[0].shape, operands[0].bits}, to);
  if (op != Op::Add && op != Op::Sub && op != Op::Mul) return {};
  const Shape shape = common_shape(operands);
  Grid x = Grid{operands[0].shape, operands[0].bits}.stretched(shape);
  const Grid y = Grid{operands[1].shape, operands[1].bits}.stretched(shape);
  for (size_t i = 0; i < x.at.size(); ++i) {
    // Integers wrap round, which only unsigned arithmetic may do.
    const auto a = static_cast<uint64_t>(x.at[i]);
    const auto b = static_cast<uint64_t>(y.at[i]);
    x.at[i] = static_cast<int64_t>(op == Op::Add ? a + b : op == Op::Sub ? a - b : a * b);
  }
  return Term::constant(x.collapsed(), to);
}

// The offsets of two indices are those of one index into both dimensions.
Term add_offsets(Writer& out, std::vector<Term> operands) {
  Offsets total{std::gcd(operands[0].offsets->scale, operands[1].offsets->scale), 1};
  for (Term& operand : operands) {
    operand.offsets->scale /= total.scale;
    total.count += (operand.offsets->count - 1) * operand.offsets->scale;
    operand = plain(out, operand);
  }
  Term sum = apply(out, Op::Add, std::move(operands), DType::Int64);
  sum.offsets = total;
  return sum;
}

// So that a number comes second.
std::optional<Op> mirror_of(Op op) {
  if (op == Op::Less || op == Op::Greater) return op == Op::Less ? Op::Greater : Op::Less;
  if (op == Op::LessEqual) return Op::GreaterEqual;
  if (op == Op::GreaterEqual) return Op::LessEqual;
  return op == Op::Equal || op == Op::NotEqual ? std::optional(op) : std::nullopt;
}

}  // namespace

Term plain(Writer& out, Term term) {
  const std::optional<Offsets> offsets = std::exchange(term.offsets, std::nullopt);
  if (!offsets || offsets->scale == 1) return term;
  const Id tensor = out.call("operator.mul", {Name{term.tensor}, offsets->scale},
                             out[term.tensor].shape, term.dtype);
  return {term.shape, term.dtype, tensor};
}

Term apply(Writer& out, Op op, std::vector<Term> operands, DType to) {
  if (op == Op::Copy && operands[0].dtype == to) return operands[0];
  if (op == Op::Add && operands[0].offsets && operands[1].offsets)
    return add_offsets(out, std::move(operands));
  for (Term& operand : operands) operand = plain(out, operand);
  if (std::optional<Term> folded = fold(op, operands, to)) return *folded;
  if (std::optional<Term> composed = compose(out, op, operands)) return *composed;
  if (const std::optional<Op> mirror = mirror_of(op); mirror && operands[0].is_number()) {
    op = *mirror;
    std::swap(operands[0], operands[1]);
  }

  Spelling spelling = op == Op::Copy ? Spelling{".to"} : spelling_of(op);
  if (op == Op::Where) spelling.numbers = kEither << 1;
  // One operand stays a tensor, and gives the result its dtype.
  const size_t first = op == Op::Where ? 1 : 0;
  if (operands[first].is_number() && operands.back().is_number()) spelling.numbers &= ~(1 << first);
  // PyTorch refuses a negative power of integers only if it is a number.
  if (op == Op::Pow && !is_floating(to)) spelling.numbers = 0;

  const Shape shape = common_shape(operands);
  Arguments arguments;
  for (const Term& operand : operands) {
    const bool may_be_number = (spelling.numbers >> arguments.size() & 1) != 0;
    arguments.push_back(operand_of(out, operand, shape, may_be_number));
  }
  if (op == Op::Copy) arguments.emplace_back(to);
  Keywords keywords;
  if (spelling.rounding != nullptr) keywords.emplace_back("rounding_mode", spelling.rounding);
  return {shape, to,
          out.call(spelling.target, std::move(arguments), squeezed(shape), to, keywords)};
}

}  // namespace finegrad::exporting
