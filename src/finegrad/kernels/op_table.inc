// Every elementwise op, one row each. The enum, the SIMD kernels, the derivatives, what backward
// saves, the C++ function, the Python binding, export, CUDA text and the tests all expand from this
// table. A row named as in `torch` needs nothing else, and `python -m tests.python.ops.table` then
// lists it in the docs.
//
//   FINEGRAD_UNARY(Enum, name, Domain, value, d/dx)
//   FINEGRAD_BINARY(Enum, name, Domain, value, d/dx, d/dy)
//
// `x` and `y` are the operands, `r` the result and `g` the result's gradient. Every column may use
// numbers, + - * /, comparisons, & and | of comparisons, and `where`. A derivative may also use the
// name of any row. A value may use those that the rows below do, which cuda/prelude.cpp has too,
// and `by_lane` with any of C's functions of one or two real numbers. `kZero` is a gradient of
// zeros; `kNone` marks an op whose result never has a gradient. Ties and kinks follow PyTorch.

// clang-format off
FINEGRAD_UNARY(Neg, neg, Number, -x, -g)
FINEGRAD_UNARY(Abs, abs, Number, abs(x), g * sign(x))
FINEGRAD_UNARY(Sign, sign, Any, sign(x), kZero)
FINEGRAD_UNARY(Square, square, Number, x * x, g * (2 * x))
FINEGRAD_UNARY(Relu, relu, Number, where(x < 0, 0, x), where(r <= 0, 0, g))
FINEGRAD_UNARY(Round, round, Number, round(x), kZero)
FINEGRAD_UNARY(Floor, floor, Number, floor(x), kZero)
FINEGRAD_UNARY(Ceil, ceil, Number, ceil(x), kZero)
FINEGRAD_UNARY(Trunc, trunc, Number, trunc(x), kZero)
FINEGRAD_UNARY(Frac, frac, Real, x - trunc(x), g)
FINEGRAD_UNARY(Reciprocal, reciprocal, Real, 1 / x, -g * (r * r))
FINEGRAD_UNARY(Sqrt, sqrt, Real, sqrt(x), g / (2 * r))
FINEGRAD_UNARY(NormRoot, norm_root, Real, sqrt(x), where(r == 0, 0, g / (2 * where(r == 0, 1, r))))
FINEGRAD_UNARY(Rsqrt, rsqrt, Real, 1 / sqrt(x), -0.5 * g * (r * r * r))
FINEGRAD_UNARY(Exp, exp, Real, exp(x), g * r)
FINEGRAD_UNARY(Exp2, exp2, Real, by_lane(std::exp2, x), g * r * 0.6931471805599453)
FINEGRAD_UNARY(Expm1, expm1, Real, expm1(x), g * (r + 1))
FINEGRAD_UNARY(Log, log, Real, log(x), g / x)
FINEGRAD_UNARY(Log2, log2, Real, by_lane(std::log2, x), g / (x * 0.6931471805599453))
FINEGRAD_UNARY(Log10, log10, Real, by_lane(std::log10, x), g / (x * 2.302585092994046))
FINEGRAD_UNARY(Log1p, log1p, Real, log1p(x), g / (x + 1))
FINEGRAD_UNARY(Sin, sin, Real, sin(x), g * cos(x))
FINEGRAD_UNARY(Cos, cos, Real, cos(x), g * -sin(x))
FINEGRAD_UNARY(Tan, tan, Real, by_lane(std::tan, x), g * (1 + r * r))
FINEGRAD_UNARY(Asin, asin, Real, by_lane(std::asin, x), g * rsqrt(1 - x * x))
FINEGRAD_UNARY(Acos, acos, Real, by_lane(std::acos, x), g * -rsqrt(1 - x * x))
FINEGRAD_UNARY(Atan, atan, Real, by_lane(std::atan, x), g / (x * x + 1))
FINEGRAD_UNARY(Sinh, sinh, Real, by_lane(std::sinh, x), g * cosh(x))
FINEGRAD_UNARY(Cosh, cosh, Real, by_lane(std::cosh, x), g * sinh(x))
FINEGRAD_UNARY(Tanh, tanh, Real, tanh(x), g * (1 - r * r))
FINEGRAD_UNARY(Asinh, asinh, Real, by_lane(std::asinh, x), g * rsqrt(x * x + 1))
FINEGRAD_UNARY(Acosh, acosh, Real, by_lane(std::acosh, x), g * rsqrt(x * x - 1))
FINEGRAD_UNARY(Atanh, atanh, Real, by_lane(std::atanh, x), g / (1 - x * x))
FINEGRAD_UNARY(Erf, erf, Real, erf(x), 1.1283791670955126 * exp(-(x * x)) * g)
FINEGRAD_UNARY(Erfc, erfc, Real, by_lane(std::erfc, x), -1.1283791670955126 * exp(-(x * x)) * g)
FINEGRAD_UNARY(Sigmoid, sigmoid, Real, sigmoid(x), g * (1 - r) * r)
FINEGRAD_UNARY(Logit, logit, Real, log(x / (1 - x)), where((x < 0) | (x > 1), r, g / (x * (1 - x))))
FINEGRAD_UNARY(LogSigmoid, log_sigmoid, Real, minimum(x, 0) - log1p(exp(-abs(x))), g * sigmoid(-x))
FINEGRAD_UNARY(Softplus, softplus, Real, where(x > 20, x, log1p(exp(x))),
               where(x > 20, g, g * sigmoid(x)))
FINEGRAD_UNARY(Silu, silu, Real, x * sigmoid(x), g * sigmoid(x) * (1 + x * (1 - sigmoid(x))))
FINEGRAD_UNARY(Gelu, gelu, Real, x * 0.5 * (1 + erf(x * 0.7071067811865476)),
               g * (0.5 * (1 + erf(x * 0.7071067811865476)) +
                    x * (0.3989422804014327 * exp(-0.5 * (x * x)))))
FINEGRAD_UNARY(IsNan, isnan, Test, x != x, kNone)
FINEGRAD_UNARY(IsInf, isinf, Test, isinf(x), kNone)
FINEGRAD_UNARY(IsFinite, isfinite, Test, (x == x) & !isinf(x), kNone)
FINEGRAD_UNARY(LogicalNot, logical_not, Test, x == 0, kNone)
FINEGRAD_UNARY(BitwiseNot, bitwise_not, Bits, ~x, kNone)

FINEGRAD_BINARY(Add, add, Any, x + y, g, g)
FINEGRAD_BINARY(Sub, sub, Number, x - y, g, -g)
FINEGRAD_BINARY(Mul, mul, Any, x * y, g * y, g * x)
FINEGRAD_BINARY(Div, div, Real, x / y, g / y, -g * ((x / y) / y))
FINEGRAD_BINARY(FloorDivide, floor_divide, Number, by_lane(floor_quotient, x, y), kZero, kZero)
FINEGRAD_BINARY(TruncDivide, trunc_divide, Number, by_lane(trunc_quotient, x, y), kZero, kZero)
FINEGRAD_BINARY(Remainder, remainder, Number, by_lane(floor_remainder, x, y),
                g, -g * floor_divide(x, y))
FINEGRAD_BINARY(Fmod, fmod, Number, by_lane(trunc_remainder, x, y), g, -g * trunc_divide(x, y))
FINEGRAD_BINARY(Pow, pow, Number, pow(x, y),
                where(y == 0, 0, g * (y * pow(x, y - 1))),
                g * where((x == 0) & (y >= 0), 0, r * log(x)))
FINEGRAD_BINARY(Atan2, atan2, Real, by_lane(std::atan2, x, y),
                g * y * where(x * x + y * y == 0, 0, 1 / (x * x + y * y)),
                -g * x * where(x * x + y * y == 0, 0, 1 / (x * x + y * y)))
FINEGRAD_BINARY(Hypot, hypot, Real, by_lane(std::hypot, x, y), g * x / r, g * y / r)
FINEGRAD_BINARY(LogAddExp, logaddexp, Real,
                where(isinf(x) & (x == y), x, maximum(x, y) + log1p(exp(-abs(x - y)))),
                g * sigmoid(x - y), g * sigmoid(y - x))
FINEGRAD_BINARY(Xlogy, xlogy, Real, where((x == 0) & (y == y), 0, x * log(y)),
                where((x == 0) & (y <= 0), 0, xlogy(g, y)), g * x / y)
FINEGRAD_BINARY(Copysign, copysign, Real, copysign(x, y), g * where(x == 0, 0, r / x), kZero)
FINEGRAD_BINARY(LeakyRelu, leaky_relu, Real, where(x > 0, x, x * y),
                where(x > 0, g, g * y), where(x > 0, 0, g * x))
FINEGRAD_BINARY(Elu, elu, Real, where(x > 0, x, expm1(x) * y),
                where(x > 0, g, g * y * exp(clamp_max(x, 0))), g * expm1(clamp_max(x, 0)))
FINEGRAD_BINARY(Huber, huber, Real, where(abs(x) >= y, y * (abs(x) - 0.5 * y), 0.5 * x * x),
                g * where(abs(x) >= y, y * sign(x), x), where(abs(x) >= y, g * (abs(x) - y), 0))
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
FINEGRAD_BINARY(LogicalAnd, logical_and, Test, (x != 0) & (y != 0), kNone, kNone)
FINEGRAD_BINARY(LogicalOr, logical_or, Test, (x != 0) | (y != 0), kNone, kNone)
FINEGRAD_BINARY(LogicalXor, logical_xor, Test, (x != 0) ^ (y != 0), kNone, kNone)
FINEGRAD_BINARY(BitwiseAnd, bitwise_and, Bits, x & y, kNone, kNone)
FINEGRAD_BINARY(BitwiseOr, bitwise_or, Bits, x | y, kNone, kNone)
FINEGRAD_BINARY(BitwiseXor, bitwise_xor, Bits, x ^ y, kNone, kNone)
// clang-format on

#undef FINEGRAD_UNARY
#undef FINEGRAD_BINARY
