// The map, conversion and derivative kernels, against long double and finite differences.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <limits>
#include <optional>
#include <vector>

#include "kernels/support.h"

namespace finegrad::kernels {
namespace {

using Exact = long double;
constexpr Exact kInf = std::numeric_limits<Exact>::infinity();
constexpr Exact kNan = std::numeric_limits<Exact>::quiet_NaN();

FINEGRAD_TEST_ON_EACH_TARGET(Elementwise);

std::vector<Op> table_rows() {
  std::vector<Op> ops;
  for (int op = static_cast<int>(Op::Where) + 1; op < kOpCount; ++op) {
    ops.push_back(static_cast<Op>(op));
  }
  return ops;
}

Exact softplus(Exact x) { return std::max<Exact>(x, 0) + std::log1p(std::exp(-std::abs(x))); }

Exact floor_remainder(Exact x, Exact y) {
  const Exact rest = std::fmod(x, y);
  return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

// A row needs no case here: tests/python/ops compares every row with PyTorch.
std::optional<Exact> known_value(Op op, Exact x, Exact y) {
  // clang-format off
  switch (op) {
    case Op::Neg: return -x;
    case Op::Abs: return std::abs(x);
    case Op::Sign: return int{x > 0} - int{x < 0};
    case Op::Square: return x * x;
    case Op::Relu: return std::max<Exact>(x, 0);
    case Op::Round: return std::nearbyint(x);
    case Op::Floor: return std::floor(x);
    case Op::Ceil: return std::ceil(x);
    case Op::Trunc: return std::trunc(x);
    case Op::Frac: return x - std::trunc(x);
    case Op::Reciprocal: return 1 / x;
    case Op::Sqrt: case Op::NormRoot: return std::sqrt(x);
    case Op::Rsqrt: return 1 / std::sqrt(x);
    case Op::Exp: return std::exp(x);
    case Op::Exp2: return std::exp2(x);
    case Op::Expm1: return std::expm1(x);
    case Op::Log: return std::log(x);
    case Op::Log2: return std::log2(x);
    case Op::Log10: return std::log10(x);
    case Op::Log1p: return std::log1p(x);
    case Op::Sin: return std::sin(x);
    case Op::Cos: return std::cos(x);
    case Op::Tan: return std::tan(x);
    case Op::Asin: return std::asin(x);
    case Op::Acos: return std::acos(x);
    case Op::Atan: return std::atan(x);
    case Op::Sinh: return std::sinh(x);
    case Op::Cosh: return std::cosh(x);
    case Op::Tanh: return std::tanh(x);
    case Op::Asinh: return std::asinh(x);
    case Op::Acosh: return std::acosh(x);
    case Op::Atanh: return std::atanh(x);
    case Op::Erf: return std::erf(x);
    case Op::Erfc: return std::erfc(x);
    case Op::Sigmoid: return 1 / (1 + std::exp(-x));
    case Op::LogSigmoid: return -softplus(-x);
    case Op::Softplus: return x > 20 ? x : softplus(x);
    case Op::Silu: return x / (1 + std::exp(-x));
    case Op::Gelu: return x / 2 * std::erfc(-x / std::sqrt(Exact{2}));
    case Op::IsNan: return std::isnan(x);
    case Op::IsInf: return std::isinf(x);
    case Op::IsFinite: return std::isfinite(x);
    case Op::LogicalNot: return x == 0;
    case Op::BitwiseNot: return -x - 1;
    case Op::Add: return x + y;
    case Op::Sub: return x - y;
    case Op::Mul: return x * y;
    case Op::Div: return x / y;
    case Op::FloorDivide:
      return y == 0 || x == 0 ? x / y : std::round((x - std::fmod(x, y)) / y) -
                                            int{std::fmod(x, y) != 0 && (x < 0) != (y < 0)};
    case Op::TruncDivide: return std::trunc(x / y);
    case Op::Remainder: return floor_remainder(x, y);
    case Op::Fmod: return std::fmod(x, y);
    case Op::Pow: return std::pow(x, y);
    case Op::Atan2: return std::atan2(x, y);
    case Op::Hypot: return std::hypot(x, y);
    case Op::LogAddExp:
      return x == y ? x + std::log(Exact{2}) : std::max(x, y) + softplus(-std::abs(x - y));
    case Op::Xlogy: return x == 0 && !std::isnan(y) ? 0 : x * std::log(y);
    case Op::Copysign: return std::copysign(x, y);
    case Op::LeakyRelu: return x > 0 ? x : x * y;
    case Op::Elu: return x > 0 ? x : y * std::expm1(x);
    case Op::Huber: return std::abs(x) >= y ? y * (std::abs(x) - y / 2) : x * x / 2;
    case Op::Maximum: case Op::ClampMin: return std::isnan(y) ? y : std::max(x, y);
    case Op::Minimum: case Op::ClampMax: return std::isnan(y) ? y : std::min(x, y);
    case Op::Equal: return x == y;
    case Op::NotEqual: return x != y;
    case Op::Less: return x < y;
    case Op::LessEqual: return x <= y;
    case Op::Greater: return x > y;
    case Op::GreaterEqual: return x >= y;
    case Op::LogicalAnd: return x != 0 && y != 0;
    case Op::LogicalOr: return x != 0 || y != 0;
    case Op::LogicalXor: return (x != 0) != (y != 0);
    case Op::BitwiseAnd: return static_cast<int64_t>(x) & static_cast<int64_t>(y);
    case Op::BitwiseOr: return static_cast<int64_t>(x) | static_cast<int64_t>(y);
    case Op::BitwiseXor: return static_cast<int64_t>(x) ^ static_cast<int64_t>(y);
    default: return std::nullopt;
  }
  // clang-format on
}

Exact reference(Op op, Exact x, Exact y) { return known_value(op, x, y).value_or(kNan); }

std::vector<Op> rows_with_a_reference() {
  std::vector<Op> ops = table_rows();
  std::erase_if(ops, [](Op op) { return !known_value(op, 1, 1); });
  return ops;
}

template <class T>
MapKernel kernel_of(Op op) {
  return map_kernel(op, dtype_of<T>, dtype_of<T>);
}

// A test's result comes back as 0 or 1.
template <class T>
Values<T> run(Op op, const Values<T>& x, const Values<T>& y) {
  const auto n = static_cast<int64_t>(x.size());
  Values<T> out(n);
  Values<bool> flags(n);
  const bool test = info(op).domain == Domain::Test;
  void* to = test ? static_cast<void*>(&flags[0]) : &out[0];
  kernel_of<T>(op)(to, &x[0], info(op).arity == 2 ? &y[0] : nullptr, nullptr, n, 0);
  for (int64_t i = 0; test && i < n; ++i) out[i] = flags[i];
  return out;
}

template <class T>
T run(Op op, T x, T y = 0) {
  const Values<T> out = run(op, Values<T>(x, 37), Values<T>(y, 37));
  EXPECT_TRUE(identical(out[0], out[36])) << info(op).name;
  return out[0];
}

// Some formulas cancel, here as in PyTorch, so their error is relative to a larger term.
Exact error_scale(Op op, Exact x, Exact y, Exact result) {
  if (op == Op::Gelu) return std::abs(x);
  if (op == Op::LogAddExp) return std::max(std::abs(result), std::abs(std::max(x, y)) + 1);
  return std::abs(result);
}

template <class T>
void expect_accurate(Op op, const Values<T>& x, const Values<T>& y) {
  using Limits = std::numeric_limits<T>;
  const Values<T> out = run(op, x, y);
  for (size_t i = 0; i < x.size(); ++i) {
    const Exact exact = reference(op, x[i], y[i]);
    if (identical(out[i], static_cast<T>(exact))) continue;
    // A product with a factor that has underflowed is only that factor's size from the truth.
    const Exact factor = op == Op::Silu ? std::abs(x[i]) : 1;
    const Exact bound = 3 * (error_scale(op, x[i], y[i], exact) * Limits::epsilon() +
                             std::max<Exact>(factor, 1) * Limits::denorm_min());
    const bool close =
        std::isfinite(out[i]) && std::isfinite(exact) && std::abs(out[i] - exact) <= bound;
    ASSERT_TRUE(close) << name_of(dtype_of<T>) << " " << info(op).name << "(" << x[i] << ", "
                       << y[i] << ") is " << out[i] << ", not " << exact;
  }
}

template <class T>
void expect_accurate_on_random_values(Op op) {
  constexpr int kCount = 4001;
  using Limits = std::numeric_limits<T>;
  Values<T> x(kCount);
  Values<T> y(kCount);
  const bool divides = op == Op::FloorDivide || op == Op::TruncDivide;
  const double spans[] = {1, 8, 110, 760, 7000, 2e7};
  for (int i = 0; i < kCount; ++i) {
    x[i] = static_cast<T>(random_real(-1, 1) * spans[i % (divides ? 2 : 6)]);
    y[i] = static_cast<T>(random_real(-5, 5));
    if (i % 7 != 0 || divides) continue;
    const auto exponent =
        random_between(Limits::min_exponent - Limits::digits, Limits::max_exponent);
    x[i] = static_cast<T>(std::ldexp(random_real(-1, 1), static_cast<int>(exponent)));
  }
  expect_accurate(op, x, y);
}

template <class T>
std::vector<T> special_values() {
  using Limits = std::numeric_limits<T>;
  const T overflow = std::log(Limits::max());
  std::vector<T> values = {Limits::quiet_NaN()};
  for (const T size : {T{0}, Limits::denorm_min(), Limits::min(), Limits::epsilon() / 4,
                       std::nextafter(T{0.5}, T{0}), T{0.5}, T{1}, T{1.5}, T{2}, T{2.5}, T{3},
                       std::nextafter(overflow, T{0}), overflow + T{0.01},
                       -std::log(Limits::denorm_min()), 1 / Limits::epsilon() - T{0.5},
                       1 / Limits::epsilon() + 1, Limits::max(), Limits::infinity()}) {
    values.insert(values.end(), {size, -size});
  }
  return values;
}

template <class T>
std::pair<Values<T>, Values<T>> all_pairs(const std::vector<T>& values) {
  const size_t count = values.size();
  std::pair<Values<T>, Values<T>> pairs(count * count, count * count);
  for (size_t i = 0; i < count * count; ++i) {
    pairs.first[i] = values[i % count];
    pairs.second[i] = values[i / count];
  }
  return pairs;
}

TEST_P(Elementwise, EveryRowIsAccurateOverTheWholeRange) {
  for (const Op op : rows_with_a_reference()) {
    if (info(op).domain == Domain::Bits) continue;
    expect_accurate_on_random_values<float>(op);
    expect_accurate_on_random_values<double>(op);
  }
}

TEST_P(Elementwise, EveryRowIsRightAtSpecialValues) {
  const auto check = []<class T>(T) {
    const auto pairs = all_pairs(special_values<T>());
    // A rounded quotient may land on a whole number that the exact one only approaches.
    const auto exact = all_pairs<T>({0, -0.0, 1, -2.5, 3, -4, INFINITY, -INFINITY, NAN});
    for (const Op op : rows_with_a_reference()) {
      const auto& inputs = op == Op::TruncDivide ? exact : pairs;
      if (info(op).domain != Domain::Bits) expect_accurate(op, inputs.first, inputs.second);
    }
  };
  check(float{});
  check(double{});
}

TEST_P(Elementwise, OddFunctionsAndRoundingsKeepTheSignOfZero) {
  for (const Op op : {Op::Round, Op::Floor, Op::Ceil, Op::Trunc, Op::Sqrt, Op::Expm1, Op::Log1p,
                      Op::Sin, Op::Tanh, Op::Erf, Op::Relu}) {
    for (const float zero : {0.0F, -0.0F}) {
      EXPECT_TRUE(identical(run(op, zero), zero)) << info(op).name;
      EXPECT_TRUE(identical<double>(run<double>(op, zero), zero)) << info(op).name;
    }
  }
  EXPECT_TRUE(identical(run(Op::Ceil, -0.7), -0.0));
  EXPECT_TRUE(identical(run(Op::Round, -0.5), -0.0));
}

TEST_P(Elementwise, SineAndCosineStayAccurateNearTheirZeros) {
  const auto check = []<class T>(T, int64_t step) {
    Values<T> x(4000);
    for (size_t i = 0; i < x.size(); ++i) x[i] = static_cast<T>(std::acos(Exact{0}) * i * step);
    expect_accurate(Op::Sin, x, x);
    expect_accurate(Op::Cos, x, x);
  };
  check(float{}, 1);
  check(double{}, 1);
  check(double{}, 1601);
}

TEST_P(Elementwise, IntegerAndBoolRowsAreExact) {
  const auto check = []<class T>(const std::vector<T>& values) {
    const auto [x, y] = all_pairs(values);
    for (const Op op : rows_with_a_reference()) {
      if (kernel_of<T>(op) == nullptr) continue;
      Values<T> expected(x.size());
      for (size_t i = 0; i < x.size(); ++i) {
        const Exact exact = reference(op, x[i], y[i]);
        expected[i] = std::isfinite(exact) ? static_cast<T>(exact) : T{};
        if (op == Op::BitwiseNot && std::is_same_v<T, bool>) expected[i] = !x[i];
      }
      EXPECT_TRUE(equal(run(op, x, y), expected)) << info(op).name;
    }
  };
  check(std::vector<bool>{false, true, true, false, true, false, false, true, true});
  check(std::vector<int32_t>{-7, -4, -2, -1, 0, 1, 2, 3, 9});
  check(std::vector<int64_t>{-7, -4, -2, -1, 0, 1, 2, 3, 15});
}

TEST_P(Elementwise, IntegersWrapAndNeverTrap) {
  const auto check = []<class T>(T) {
    constexpr T kMin = std::numeric_limits<T>::min();
    constexpr T kMax = std::numeric_limits<T>::max();
    EXPECT_EQ(run<T>(Op::Add, kMax, 1), kMin);
    EXPECT_EQ(run<T>(Op::Sub, kMin, 1), kMax);
    EXPECT_EQ(run<T>(Op::Mul, kMax, kMax), 1);
    EXPECT_EQ(run<T>(Op::Abs, kMin), kMin);
    EXPECT_EQ(run<T>(Op::Neg, kMin), kMin);
    EXPECT_EQ(run<T>(Op::Pow, 2, 8 * sizeof(T) - 1), kMin);
    EXPECT_EQ(run<T>(Op::FloorDivide, kMin, -1), kMin);
    EXPECT_EQ(run<T>(Op::Remainder, kMin, -1), 0);
  };
  check(int32_t{});
  check(int64_t{});
}

TEST_P(Elementwise, KernelsExistForExactlyTheDomain) {
  EXPECT_EQ(kernel_of<int64_t>(Op::Exp), nullptr);
  EXPECT_EQ(kernel_of<bool>(Op::Sub), nullptr);
  EXPECT_EQ(kernel_of<float>(Op::BitwiseAnd), nullptr);
  EXPECT_NE(kernel_of<bool>(Op::Add), nullptr);
  EXPECT_NE(kernel_of<int32_t>(Op::Pow), nullptr);
}

// A page that ends where an unreadable one begins.
class GuardedPage {
 public:
  GuardedPage() { mprotect(start_ + size_, size_, PROT_NONE); }
  GuardedPage(const GuardedPage&) = delete;
  ~GuardedPage() { munmap(start_, 2 * size_); }

  void* last(size_t bytes) const { return start_ + size_ - bytes; }
  template <class T>
  T* holding(const Values<T>& values, size_t count) const {
    return static_cast<T*>(std::memcpy(last(count * sizeof(T)), &values[0], count * sizeof(T)));
  }

 private:
  size_t size_ = sysconf(_SC_PAGESIZE);
  char* start_ = static_cast<char*>(
      mmap(nullptr, 2 * size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
};

template <class T>
void expect_same_as_alone(Op op, size_t n, unsigned uniform) {
  static const GuardedPage pages[3];
  Values<T> xs = small_numbers<T>(n);
  const Values<T> ys = small_numbers<T>(n);
  if constexpr (std::is_floating_point_v<T>) xs *= T{0.37};
  const T* x = pages[0].holding(xs, (uniform & 1) != 0 ? 1 : n);
  const T* y = pages[1].holding(ys, (uniform & 2) != 0 ? 1 : n);
  const bool test = info(op).domain == Domain::Test;
  void* out = pages[2].last(n * (test ? 1 : sizeof(T)));
  kernel_of<T>(op)(out, x, y, nullptr, static_cast<int64_t>(n), uniform);
  for (size_t i = 0; i < n; ++i) {
    T alone{};
    bool flag = false;
    kernel_of<T>(op)(test ? static_cast<void*>(&flag) : &alone, x + ((uniform & 1) != 0 ? 0 : i),
                     y + ((uniform & 2) != 0 ? 0 : i), nullptr, 1, 0);
    const bool same =
        test ? static_cast<bool*>(out)[i] == flag : identical(static_cast<T*>(out)[i], alone);
    ASSERT_TRUE(same) << info(op).name << " " << name_of(dtype_of<T>) << " at " << i << " of " << n;
  }
}

TEST_P(Elementwise, AResultDoesNotDependOnItsPlaceAndNothingPassesTheEnd) {
  std::vector<Op> ops = table_rows();
  ops.push_back(Op::Copy);
  for_each_type([&]<class T>(T) {
    for (const Op op : ops) {
      if (kernel_of<T>(op) == nullptr) continue;
      for (unsigned uniform = 0; uniform < 1U << info(op).arity; ++uniform) {
        for (const size_t n : {1, 3, 4, 8, 15, 32, 287}) expect_same_as_alone<T>(op, n, uniform);
      }
    }
  });
}

TEST_P(Elementwise, WhereSelectsWithAnyOperandsUniform) {
  for_each_type([]<class T>(T) {
    constexpr int kCount = 87;
    const Values<bool> condition = small_numbers<bool>(kCount);
    const Values<T> x = small_numbers<T>(kCount);
    const Values<T> y = small_numbers<T>(kCount);
    for (unsigned uniform = 0; uniform < 8; ++uniform) {
      Values<T> out(kCount);
      Values<T> expected(kCount);
      for (int i = 0; i < kCount; ++i) {
        const auto at = [&](unsigned bit) { return (uniform & bit) != 0 ? 0 : i; };
        expected[i] = condition[at(1)] ? x[at(2)] : y[at(4)];
      }
      kernel_of<T>(Op::Where)(&out[0], &condition[0], &x[0], &y[0], kCount, uniform);
      EXPECT_TRUE(equal(out, expected));
    }
  });
}

template <class To, class From>
Values<To> converted(const Values<From>& x, unsigned uniform = 0) {
  Values<To> out(x.size());
  map_kernel(Op::Copy, dtype_of<To>, dtype_of<From>)(&out[0], &x[0], nullptr, nullptr,
                                                     static_cast<int64_t>(x.size()), uniform);
  return out;
}

TEST_P(Elementwise, ConvertsBetweenAllDTypes) {
  for_each_type([]<class To>(To) {
    for_each_type([]<class From>(From) {
      Values<From> x = small_numbers<From>(71);
      if constexpr (std::is_floating_point_v<From>) x *= From{0.9};
      Values<To> expected(x.size());
      for (size_t i = 0; i < x.size(); ++i) expected[i] = static_cast<To>(x[i]);
      EXPECT_TRUE(equal(converted<To>(x), expected));
      EXPECT_TRUE(equal(converted<To>(x, 1), Values<To>(expected[0], x.size())));
    });
  });
}

TEST_P(Elementwise, AFloatThatDoesNotFitBecomesTheLowestInteger) {
  for (const Exact value : {kNan, kInf, -kInf, 0x1p63L, -1e30L}) {
    const Values<float> x(static_cast<float>(value), 19);
    EXPECT_TRUE(equal(converted<int32_t>(x), Values<int32_t>(INT32_MIN, 19)));
    EXPECT_TRUE(equal(converted<int64_t>(x), Values<int64_t>(INT64_MIN, 19)));
    EXPECT_TRUE(equal(converted<bool>(x), Values<bool>(true, 19)));
  }
  EXPECT_EQ(converted<float>(Values<double>(1e300, 19))[0], kInf);
}

template <class T>
DerivativeKernel derivative_of(Op op, int operand) {
  return active.derivative[static_cast<int>(op)][operand][static_cast<int>(dtype_of<T>)];
}

template <class T>
void expect_slopes(Op op, int operand, double tolerance) {
  constexpr int kCount = 45;
  constexpr Exact kStep = 1e-7;
  Values<T> x(kCount);
  Values<T> y(kCount);
  for (int i = 0; i < kCount; ++i) {
    x[i] = static_cast<T>(0.1231 * i - 2.63);
    y[i] = static_cast<T>(0.1173 * (i * 7 % kCount) - 2.41);
  }
  const Values<T> g = small_numbers<T>(kCount);
  const Values<T> r = run(op, x, y);
  const DerivativeArgs args = {&g[0], &x[0], operand < info(op).arity ? &y[0] : nullptr, &r[0], 0};
  Values<T> out(kCount);
  Values<T> added(1, kCount);
  derivative_of<T>(op, operand)(&out[0], args, kCount, false);
  derivative_of<T>(op, operand)(&added[0], args, kCount, true);
  EXPECT_TRUE(equal<T>(added, out + T{1})) << info(op).name;
  int checked = 0;
  for (int i = 0; i < kCount; ++i) {
    const auto moved = [&](Exact by) {
      return reference(op, x[i] + (operand == 0 ? by : 0), y[i] + (operand == 1 ? by : 0));
    };
    const auto slope = static_cast<double>(g[i] * (moved(kStep) - moved(-kStep)) / (2 * kStep));
    if (std::isnan(slope)) continue;
    ++checked;
    EXPECT_NEAR(out[i], slope, tolerance * (1 + std::abs(slope)))
        << info(op).name << " by operand " << operand << " at " << x[i] << ", " << y[i];
  }
  EXPECT_GE(checked, 10) << info(op).name;
}

TEST_P(Elementwise, DerivativesMatchFiniteDifferences) {
  for (const Op op : rows_with_a_reference()) {
    if (info(op).domain == Domain::Test || info(op).domain == Domain::Bits) continue;
    for (int operand = 0; operand < info(op).arity; ++operand) {
      expect_slopes<float>(op, operand, 1e-5);
      expect_slopes<double>(op, operand, 1e-8);
    }
  }
}

double slope_at(Op op, int operand, double x, double y = 0) {
  const double g = 1;
  const double r = run(op, x, y);
  double out = 0;
  derivative_of<double>(op, operand)(&out, {&g, &x, &y, &r, 0}, 1, false);
  return out;
}

TEST_P(Elementwise, TiesAndKinksFollowPyTorch) {
  EXPECT_EQ(slope_at(Op::Relu, 0, 0), 0);
  EXPECT_EQ(slope_at(Op::Abs, 0, 0), 0);
  EXPECT_EQ(slope_at(Op::NormRoot, 0, 0), 0);
  EXPECT_EQ(slope_at(Op::Maximum, 1, 2, 2), 0.5);
  EXPECT_EQ(slope_at(Op::ClampMin, 0, 2, 2), 1);
  EXPECT_EQ(slope_at(Op::ClampMin, 1, 2, 2), 0);
  EXPECT_EQ(slope_at(Op::Pow, 0, 0, 0), 0);
  EXPECT_EQ(slope_at(Op::Pow, 1, 0, 2), 0);
  EXPECT_EQ(slope_at(Op::Atan2, 0, 0, 0), 0);
  EXPECT_EQ(slope_at(Op::Xlogy, 0, 0, 0), 0);
  EXPECT_EQ(slope_at(Op::Copysign, 0, 0, -1), 0);
  EXPECT_EQ(slope_at(Op::LeakyRelu, 0, 0, 0.25), 0.25);
  EXPECT_EQ(slope_at(Op::Elu, 0, 0, 2), 2);
}

TEST_P(Elementwise, ADerivativeTakesUniformAndAbsentOperandsAndMayOverwriteItsGradient) {
  Values<float> g = small_numbers<float>(45);
  const Values<float> expected = g * 3.0F;
  const float y = 3;
  derivative_of<float>(Op::Mul, 0)(&g[0], {&g[0], nullptr, &y, nullptr, 2}, 45, false);
  EXPECT_TRUE(equal(g, expected));
}

}  // namespace
}  // namespace finegrad::kernels
