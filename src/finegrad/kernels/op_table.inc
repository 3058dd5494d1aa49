// Every elementwise op, one row each. The enum, the SIMD kernels, the derivative kernels, the
// recorded derivatives, what backward saves and the Python bindings all expand from this table.
//
//   FINEGRAD_UNARY(Enum, name, Domain, value, d/dx)
//   FINEGRAD_BINARY(Enum, name, Domain, value, d/dx, d/dy)
//
// `x` and `y` are the operands, `r` the result and `g` the result's gradient. A derivative may use
// numbers, + - * /, comparisons, & and | of comparisons, `where`, and the name of any row. `kZero`
// is a gradient of zeros; `kNone` marks an op whose result never has a gradient. Ties and kinks
// follow PyTorch.

// clang-format off
FINEGRAD_UNARY(Neg, neg, Number, -x, -g)
FINEGRAD_UNARY(Abs, abs, Number, abs(x), g * sign(x))
FINEGRAD_UNARY(Sign, sign, Any, sign(x), kZero)
FINEGRAD_UNARY(Square, square, Number, x * x, g * (2 * x))
FINEGRAD_UNARY(Relu, relu, Number, maximum(x, 0), where(r <= 0, 0, g))
FINEGRAD_UNARY(Round, round, Number, round(x), kZero)
FINEGRAD_UNARY(Floor, floor, Number, floor(x), kZero)
FINEGRAD_UNARY(Ceil, ceil, Number, ceil(x), kZero)
FINEGRAD_UNARY(Trunc, trunc, Number, trunc(x), kZero)
FINEGRAD_UNARY(Reciprocal, reciprocal, Real, 1 / x, -g * (r * r))
FINEGRAD_UNARY(Sqrt, sqrt, Real, sqrt(x), g / (2 * r))
FINEGRAD_UNARY(NormRoot, norm_root, Real, sqrt(x), where(r == 0, 0, g / (2 * where(r == 0, 1, r))))
FINEGRAD_UNARY(Rsqrt, rsqrt, Real, 1 / sqrt(x), -0.5 * g * (r * r * r))
FINEGRAD_UNARY(Exp, exp, Real, exp(x), g * r)
FINEGRAD_UNARY(Expm1, expm1, Real, expm1(x), g * (r + 1))
FINEGRAD_UNARY(Log, log, Real, log(x), g / x)
FINEGRAD_UNARY(Log1p, log1p, Real, log1p(x), g / (x + 1))
FINEGRAD_UNARY(Sin, sin, Real, sin(x), g * cos(x))
FINEGRAD_UNARY(Cos, cos, Real, cos(x), g * -sin(x))
FINEGRAD_UNARY(Tanh, tanh, Real, tanh(x), g * (1 - r * r))
FINEGRAD_UNARY(Sigmoid, sigmoid, Real, 1 / (1 + exp(-x)), g * (1 - r) * r)
FINEGRAD_UNARY(IsNan, isnan, Test, x != x, kNone)
FINEGRAD_UNARY(IsInf, isinf, Test, isinf(x), kNone)
FINEGRAD_UNARY(LogicalNot, logical_not, Test, x == 0, kNone)
FINEGRAD_UNARY(BitwiseNot, bitwise_not, Bits, ~x, kNone)

FINEGRAD_BINARY(Add, add, Any, x + y, g, g)
FINEGRAD_BINARY(Sub, sub, Number, x - y, g, -g)
FINEGRAD_BINARY(Mul, mul, Any, x * y, g * y, g * x)
FINEGRAD_BINARY(Div, div, Real, x / y, g / y, -g * ((x / y) / y))
FINEGRAD_BINARY(Pow, pow, Number, pow(x, y),
                where(y == 0, 0, g * (y * pow(x, y - 1))),
                g * where((x == 0) & (y >= 0), 0, r * log(x)))
FINEGRAD_BINARY(Maximum, maximum, Any, maximum(x, y),
                where(x < y, 0, where(x == y, g / 2, g)), where(x > y, 0, where(x == y, g / 2, g)))
FINEGRAD_BINARY(Minimum, minimum, Any, minimum(x, y),
                where(x > y, 0, where(x == y, g / 2, g)), where(x < y, 0, where(x == y, g / 2, g)))
FINEGRAD_BINARY(ClampMin, clamp_min, Number, maximum(x, y), where(x >= y, g, 0), where(x < y, g, 0))
FINEGRAD_BINARY(ClampMax, clamp_max, Number, minimum(x, y), where(x <= y, g, 0), where(x > y, g, 0))
FINEGRAD_BINARY(Equal, eq, Test, x == y, kNone, kNone)
FINEGRAD_BINARY(NotEqual, ne, Test, x != y, kNone, kNone)
FINEGRAD_BINARY(Less, lt, Test, x < y, kNone, kNone)
FINEGRAD_BINARY(LessEqual, le, Test, x <= y, kNone, kNone)
FINEGRAD_BINARY(Greater, gt, Test, x > y, kNone, kNone)
FINEGRAD_BINARY(GreaterEqual, ge, Test, x >= y, kNone, kNone)
FINEGRAD_BINARY(BitwiseAnd, bitwise_and, Bits, x & y, kNone, kNone)
FINEGRAD_BINARY(BitwiseOr, bitwise_or, Bits, x | y, kNone, kNone)
FINEGRAD_BINARY(BitwiseXor, bitwise_xor, Bits, x ^ y, kNone, kNone)
// clang-format on

#undef FINEGRAD_UNARY
#undef FINEGRAD_BINARY
