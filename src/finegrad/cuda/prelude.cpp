// `Number` stands where the CPU's kernels have `Pack`, so a row's value is the same text on both.
#include "finegrad/cuda/prelude.h"

namespace finegrad::cuda {
namespace {

constexpr std::string_view kValues[] = {
    "x",
    "x",
#define FINEGRAD_UNARY(Enum, name, domain, value, ...) #value,
#define FINEGRAD_BINARY(Enum, name, domain, value, ...) #value,
#include "finegrad/kernels/op_table.inc"
};

constexpr std::string_view kTraits = R"cuda(
typedef long long Long;
typedef unsigned long long Bits64;

// `Wrap` is the type in which arithmetic cannot overflow.
template <class W, class B, bool kIsReal>
struct TraitsOf {
  typedef W Wrap;
  typedef B Bits;
  static constexpr bool kReal = kIsReal;
};
template <class T> struct Traits;
template <> struct Traits<bool> : TraitsOf<int, unsigned char, false> {};
template <> struct Traits<int> : TraitsOf<unsigned, unsigned, false> {};
template <> struct Traits<Long> : TraitsOf<Bits64, Bits64, false> {};
template <> struct Traits<float> : TraitsOf<float, unsigned, true> {};
template <> struct Traits<double> : TraitsOf<double, Bits64, true> {};
)cuda";

constexpr std::string_view kNumber = R"cuda(
// Literals take its type. Integers wrap; for bool, + is `or` and * is `and`.
template <class T>
struct Number {
  typedef typename Traits<T>::Wrap Wrap;
  static constexpr bool kReal = Traits<T>::kReal;
  T v;

  template <class Literal>
  Number(Literal literal) : v(T(literal)) {}

  friend Number operator+(Number x, Number y) { return Wrap(x.v) + Wrap(y.v); }
  friend Number operator-(Number x, Number y) { return Wrap(x.v) - Wrap(y.v); }
  friend Number operator*(Number x, Number y) { return Wrap(x.v) * Wrap(y.v); }
  friend Number operator/(Number x, Number y) { return x.v / y.v; }
  friend Number operator&(Number x, Number y) { return x.v & y.v; }
  friend Number operator|(Number x, Number y) { return x.v | y.v; }
  friend Number operator^(Number x, Number y) { return x.v ^ y.v; }
  friend Number operator-(Number x) { return -Wrap(x.v); }
  friend Number operator~(Number x) { return x ^ -1; }
  friend bool operator==(Number x, Number y) { return x.v == y.v; }
  friend bool operator!=(Number x, Number y) { return x.v != y.v; }
  friend bool operator<(Number x, Number y) { return x.v < y.v; }
  friend bool operator>(Number x, Number y) { return x.v > y.v; }
  friend bool operator<=(Number x, Number y) { return x.v <= y.v; }
  friend bool operator>=(Number x, Number y) { return x.v >= y.v; }

  friend Number where(bool condition, Number x, Number y) { return condition ? x.v : y.v; }
  friend Number maximum(Number x, Number y) { return where(x < y || y != y, y, x); }
  friend Number minimum(Number x, Number y) { return where(x > y || y != y, y, x); }
  friend Number sign(Number x) { return x > 0 ? 1 : x < 0 ? -1 : 0; }
  friend Number sigmoid(Number x) { return 1 / (1 + real::exp(-x)); }
  friend bool isnan(Number x) { return x != x; }
  friend bool isinf(Number x) { return kReal && x == x && x - x != 0; }
  friend Number abs(Number x) { if constexpr (kReal) return real::fabs(x); else return where(x < 0, -x, x); }
  friend Number round(Number x) { if constexpr (kReal) return real::rint(x); else return x; }
  friend Number floor(Number x) { if constexpr (kReal) return real::floor(x); else return x; }
  friend Number ceil(Number x) { if constexpr (kReal) return real::ceil(x); else return x; }
  friend Number trunc(Number x) { if constexpr (kReal) return real::trunc(x); else return x; }

  friend Number pow(Number x, Number y) {
    if (y == 2) return x * x;
    if constexpr (kReal) {
      if (y == 1) return x;
      if (y == 3) return x * x * x;
      if (y == -1) return 1 / x;
      if (y == 0.5 && x > 0) return real::sqrt(x);
      if (y == -0.5 && x > 0) return 1 / real::sqrt(x);
      return real::pow(x, y);
    } else {
      if (y < 0 && x != 1 && x != -1) return 0;
      Number power = 1;
      for (Wrap bits = y.v; bits != 0; bits >>= 1, x = x * x) power = where(bits & 1, power * x, power);
      return power;
    }
  }

  // An integer divisor of zero, which the ops reject, gives zero.
  friend Number trunc_quotient(Number x, Number y) {
    if constexpr (kReal) return trunc(x / y); else return y == -1 ? -x : y == 0 ? y : x / y;
  }
  friend Number trunc_remainder(Number x, Number y) {
    if constexpr (kReal) return real::fmod(x, y); else return y == 0 || y == -1 ? 0 : x.v % y.v;
  }
  friend bool overshoots(Number rest, Number y) { return rest != 0 && (rest < 0) != (y < 0); }
  friend Number floor_remainder(Number x, Number y) {
    const Number rest = trunc_remainder(x, y);
    return where(overshoots(rest, y), rest + y, rest);
  }
  friend Number floor_quotient(Number x, Number y) {
    const Number rest = trunc_remainder(x, y);
    if constexpr (kReal) {
      const Number nearly = (x - rest) / y - overshoots(rest, y);
      const Number whole = floor(nearly) + (nearly - floor(nearly) > 0.5);
      return y == 0 ? x / y : nearly == 0 ? real::copysign(Number(0), x / y) : whole;
    } else {
      return trunc_quotient(x, y) - overshoots(rest, y);
    }
  }
};

#define by_lane(f, ...) f(__VA_ARGS__)
namespace std = real;
using real::copysign; using real::cos; using real::erf; using real::exp; using real::expm1;
using real::log; using real::log1p; using real::sin; using real::sqrt; using real::tanh;

// A float that an integer cannot hold becomes its lowest value, as on the host.
template <class To, class From>
Number<To> convert(Number<From> x) {
  if constexpr (Traits<From>::kReal && !Traits<To>::kReal && sizeof(To) > 1) {
    const To lowest = To(typename Traits<To>::Wrap(1) << (8 * sizeof(To) - 1));
    if (!(abs(x) < -From(lowest))) return lowest;
  }
  return x.v;
}

template <class T>
bool same_bits(Number<T> x, Number<T> y) {
  typename Traits<T>::Bits a, b;
  memcpy(&a, &x.v, sizeof(T));
  memcpy(&b, &y.v, sizeof(T));
  return a == b;
}

template <class T>
void add_atomically(T* to, T value) { atomicAdd(to, value); }
inline void add_atomically(Long* to, Long value) { atomicAdd((Bits64*)to, Bits64(value)); }
)cuda";

constexpr std::string_view kArguments = R"cuda(
// A kernel's only argument. Its first words are the addresses of the run's table of bases and of
// the program's tables. Others may name a base and a byte in it, or a table by its start.
template <int kCount>
struct Words {
  Long at[kCount];

  template <class T>
  T* address(Long word) const {
    return (T*)(((char* const*)at[0])[word >> 40] + (word & ((1LL << 40) - 1)));
  }
  const Long* table(Long word) const { return (const Long*)at[1] + word; }
  // The run goes on within bounds, and the host later reads its first failure.
  void fail(Long status, Long code) const {
    Long* first = address<Long>(status);
    if (*first == 0) *first = code;
  }
};
)cuda";

// All of C's functions of one or two real numbers, so that a row may use any.
constexpr std::string_view kUnaryMath[] = {
    "acos", "acosh", "asin",  "asinh", "atan",   "atanh",     "cbrt", "ceil",  "cos",
    "cosh", "erf",   "erfc",  "exp",   "exp2",   "expm1",     "fabs", "floor", "lgamma",
    "log",  "log10", "log1p", "log2",  "logb",   "nearbyint", "rint", "round", "sin",
    "sinh", "sqrt",  "tan",   "tanh",  "tgamma", "trunc"};
constexpr std::string_view kBinaryMath[] = {"atan2", "copysign", "fdim",      "fmax", "fmin",
                                            "fmod",  "hypot",    "nextafter", "pow",  "remainder"};

// The C library's function of this name, on numbers.
std::string real_function(const std::string& name, bool is_binary) {
  const std::string call = is_binary ? "(x.v, y.v);" : "(x.v);";
  return "template <class T> Number<T> " + name + "(Number<T> x" +
         (is_binary ? ", Number<T> y" : "") + ") { if constexpr (sizeof(T) == 4) return ::" + name +
         "f" + call + " else return ::" + name + call + " }\n";
}

std::string op_function(Op op) {
  const OpInfo& row = info(op);
  const std::string result = row.domain == Domain::Test ? "Number<bool>" : "Number<T>";
  return "template <class T> " + result + " op_" + std::string(row.name) + "(Number<T> x" +
         (row.arity == 2 ? ", Number<T> y" : "") + ") { return " +
         std::string(kValues[static_cast<int>(op)]) + "; }\n";
}

}  // namespace

std::string prelude(const std::set<Op>& ops) {
  std::string text(kTraits);
  text += "\ntemplate <class T> struct Number;\nnamespace real {\n";
  for (const std::string_view name : kUnaryMath) text += real_function(std::string(name), false);
  for (const std::string_view name : kBinaryMath) text += real_function(std::string(name), true);
  text += "}\n";
  text += kNumber;
  text += kArguments;
  text += '\n';
  for (const Op op : ops) {
    if (op != Op::Copy && op != Op::Where) text += op_function(op);
  }
  return text;
}

}  // namespace finegrad::cuda
