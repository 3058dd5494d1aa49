// The kernels that compute a derivative of an elementwise op in one pass.
#include "finegrad/kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "finegrad/kernels/simd/derivatives.cpp"
#include <hwy/foreach_target.h>

#include "finegrad/kernels/simd/values-inl.h"

HWY_BEFORE_NAMESPACE();
namespace finegrad::kernels::HWY_NAMESPACE {
namespace {

template <Op kOp, int kOperand>
struct Which {};

// The derivative columns of the op table. The rows' names are members, so that in a formula they
// hide the functions from which the values are made.
template <class P>
struct Formulas {
#define FINEGRAD_UNARY(Enum, name, ...) \
  static HWY_INLINE auto name(P x) { return Value<Op::Enum>::of(x); }
#define FINEGRAD_BINARY(Enum, name, ...) \
  static HWY_INLINE auto name(P x, P y) { return Value<Op::Enum>::of(x, y); }
#include "finegrad/kernels/op_table.inc"

  static constexpr int kZero = 0;
  static constexpr int kNone = 0;

#define FINEGRAD_FORMULA(Enum, operand, formula)                                               \
  static HWY_INLINE P of(Which<Op::Enum, operand>, [[maybe_unused]] P g, [[maybe_unused]] P x, \
                         [[maybe_unused]] P y, [[maybe_unused]] P r) {                         \
    return formula;                                                                            \
  }
#define FINEGRAD_UNARY(Enum, name, domain, value, dx) FINEGRAD_FORMULA(Enum, 0, dx)
#define FINEGRAD_BINARY(Enum, name, domain, value, dx, dy) \
  FINEGRAD_FORMULA(Enum, 0, dx) FINEGRAD_FORMULA(Enum, 1, dy)
#include "finegrad/kernels/op_table.inc"
#undef FINEGRAD_FORMULA
};

template <class Formula, class T>
struct DerivativeStep {
  T* out;
  const T* g;
  Operand<T> x;
  Operand<T> y;
  const T* r;
  bool add;

  template <class P>
  HWY_INLINE void at(int64_t i) const {
    const P value = Formulas<P>::of(Formula(), P::load(g + i), x.template at<P>(i),
                                    y.template at<P>(i), P::load(r + i));
    (add ? P::load(out + i) + value : value).store(out + i);
  }
};

// For whole vectors, with no operand uniform.
template <class Formula, bool kAdd, class T>
HWY_INLINE void run_vectors(T* out, const T* g, const T* x, const T* y, const T* r, int64_t n) {
  using P = Pack<T, kFull<T>>;
  for (int64_t i = 0; i < n; i += kFull<T>) {
    const P value =
        Formulas<P>::of(Formula(), P::load(g + i), P::load(x + i), P::load(y + i), P::load(r + i));
    (kAdd ? P::load(out + i) + value : value).store(out + i);
  }
}

// The formulas that do so little that the general step's own instructions would slow them.
template <Op kOp, int kOperand>
constexpr bool is_cheap(Which<kOp, kOperand> /*formula*/) {
  return kOp == Op::Add || kOp == Op::Sub || kOp == Op::Mul || kOp == Op::Tanh ||
         kOp == Op::Sigmoid || kOp == Op::Exp;
}

template <class Formula, class T>
HWY_NOINLINE void any_derivative(void* out, const DerivativeArgs& args, int64_t n, bool add) {
  // What the formula ignores may be null. `out` stands in for it, and the compiler drops the loads.
  const auto readable = [out](const void* data) {
    return static_cast<const T*>(data != nullptr ? data : out);
  };
  const DerivativeStep<Formula, T> step{static_cast<T*>(out),
                                        readable(args.g),
                                        {readable(args.x), args.uniform & 1},
                                        {readable(args.y), args.uniform & 2},
                                        readable(args.r),
                                        add};
  for_each_pack<T>(0, n, step);
}

template <class Formula, class T>
void derivative(void* out, const DerivativeArgs& args, int64_t n, bool add) {
  if constexpr (is_cheap(Formula())) {
    if (args.uniform == 0 && n % kFull<T> == 0) {
      auto* to = static_cast<T*>(out);
      const auto row = [to](const void* data) {
        return data != nullptr ? static_cast<const T*>(data) : to;
      };
      const T *g = static_cast<const T*>(args.g), *x = row(args.x), *y = row(args.y),
              *r = row(args.r);
      return add ? run_vectors<Formula, true>(to, g, x, y, r, n)
                 : run_vectors<Formula, false>(to, g, x, y, r, n);
    }
  }
  any_derivative<Formula, T>(out, args, n, add);
}

template <Op kOp, int kOperand>
void install_formula() {
  if constexpr (info(kOp).domain != Domain::Test && info(kOp).domain != Domain::Bits) {
    DerivativeKernel* kernels = active.derivative[static_cast<int>(kOp)][kOperand];
    kernels[static_cast<int>(DType::Float32)] = derivative<Which<kOp, kOperand>, float>;
    kernels[static_cast<int>(DType::Float64)] = derivative<Which<kOp, kOperand>, double>;
  }
}

void install() {
#define FINEGRAD_UNARY(Enum, ...) install_formula<Op::Enum, 0>();
#define FINEGRAD_BINARY(Enum, ...) FINEGRAD_UNARY(Enum, ) install_formula<Op::Enum, 1>();
#include "finegrad/kernels/op_table.inc"
}

}  // namespace
}  // namespace finegrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace finegrad::kernels {
HWY_EXPORT(install);
void install_derivatives() { HWY_DYNAMIC_DISPATCH(install)(); }
}  // namespace finegrad::kernels
#endif
