// The kernels that compute an elementwise op or change a dtype.
#include <utility>

#include "finegrad/kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "finegrad/kernels/simd/maps.cpp"
#include <hwy/foreach_target.h>

#include "finegrad/kernels/simd/values-inl.h"

HWY_BEFORE_NAMESPACE();
namespace finegrad::kernels::HWY_NAMESPACE {
namespace {

template <Op kOp, class T>
struct MapStep {
  using Result = std::conditional_t<info(kOp).domain == Domain::Test, bool, T>;
  Result* out;
  Operand<T> x;
  Operand<T> y;

  template <class P>
  HWY_INLINE void at(int64_t i) const {
    if constexpr (info(kOp).arity == 1) {
      Value<kOp>::of(x.template at<P>(i)).store(out + i);
    } else {
      Value<kOp>::of(x.template at<P>(i), y.template at<P>(i)).store(out + i);
    }
  }
};

// The kernels that do so little that a loop's own instructions would slow them.
template <Op kOp, class T>
constexpr bool kUnrolled = kFull<T> != 1 && (kOp == Op::Copy || kOp == Op::Add || kOp == Op::Sub ||
                                             kOp == Op::Mul || kOp == Op::Div);

template <bool kUniform, class P>
HWY_INLINE P read(const void* from, int64_t i) {
  const auto* data = static_cast<const typename P::Type*>(from);
  return kUniform ? P(*data) : P::load(data + i);
}

// A step that knows which operands are uniform, and so does no more than the op needs.
template <Op kOp, class T, unsigned kUniform>
struct LeanStep {
  T* out;
  const void* x;
  const void* y;

  template <class P>
  HWY_INLINE P value(int64_t i) const {
    if constexpr (kOp == Op::Copy) {
      return read < kUniform != 0, P > (x, i);
    } else {
      return Value<kOp>::of(read < (kUniform & 1) != 0, P > (x, i), read < (kUniform & 2) != 0,
                            P > (y, i));
    }
  }
  template <class P>
  HWY_INLINE void at(int64_t i) const {
    value<P>(i).store(out + i);
  }

  // All results come before any store, so the places may repeat even when `out` is an operand.
  template <class P, class... Index>
  HWY_INLINE void at_all(Index... i) const {
    const P values[] = {value<P>(i)...};
    const P* next = values;
    (next++->store(out + i), ...);
  }

  HWY_INLINE void run(int64_t n) const {
    constexpr int64_t kLanes = kFull<T>;
    if (n >= 1 && n <= 3) return at_all<Pack<T, 1>>(0, n / 2, n - 1);
    int64_t i = 0;
    for (; i + 4 * kLanes <= n; i += 4 * kLanes) {
      at_all<Pack<T, kLanes>>(i, i + kLanes, i + 2 * kLanes, i + 3 * kLanes);
    }
    if (i < n) for_each_pack<T>(i, n, *this);
  }
};

template <Op kOp, class T>
void map(void* out, const void* x, const void* y, const void* /*z*/, int64_t n, unsigned uniform) {
  using Step = MapStep<kOp, T>;
  auto* to = static_cast<typename Step::Result*>(out);
  if constexpr (kUnrolled<kOp, T>) {
    if (HWY_LIKELY(uniform == 0)) return LeanStep<kOp, T, 0>{to, x, y}.run(n);
    if (uniform == 1 || kOp == Op::Copy) return LeanStep<kOp, T, 1>{to, x, y}.run(n);
    if (uniform == 2) return LeanStep<kOp, T, 2>{to, x, y}.run(n);
  }
  for_each_pack<T>(0, n, Step{to, {x, uniform & 1}, {y, info(kOp).arity == 2 ? uniform & 2 : 0}});
}

template <class T>
struct WhereStep {
  T* out;
  Operand<bool> condition;
  Operand<T> x;
  Operand<T> y;

  template <class P>
  HWY_INLINE void at(int64_t i) const {
    const auto mask = to_mask<T>(condition.template at<Pack<bool, P::kCount>>(i));
    where(mask, x.template at<P>(i), y.template at<P>(i)).store(out + i);
  }
};

template <class T>
void select(void* out, const void* condition, const void* x, const void* y, int64_t n,
            unsigned uniform) {
  const WhereStep<T> step{
      static_cast<T*>(out), {condition, uniform & 1}, {x, uniform & 2}, {y, uniform & 4}};
  for_each_pack<T>(0, n, step);
}

// Left to the compiler, because Highway's conversions saturate where PyTorch's do not.
template <class To, class From>
void convert_row(void* out, const void* x, const void* /*y*/, const void* /*z*/, int64_t n,
                 unsigned uniform) {
  if (uniform != 0) {
    const To value = convert<To>(*static_cast<const From*>(x));
    return map<Op::Copy, To>(out, &value, nullptr, nullptr, n, 1);
  }
  auto* to = static_cast<Lane<To>*>(out);
  const auto* from = static_cast<const Lane<From>*>(x);
#pragma omp simd
  for (int64_t i = 0; i < n; ++i) to[i] = convert<To>(from[i]);
}

constexpr bool contains(Domain domain, DType dtype) {
  if (domain == Domain::Real) return is_floating(dtype);
  if (domain == Domain::Bits) return !is_floating(dtype);
  return domain != Domain::Number || dtype != DType::Bool;
}

template <Op kOp, class T>
constexpr MapKernel map_for() {
  if constexpr (kOp == Op::Where) {
    return select<T>;
  } else if constexpr (contains(info(kOp).domain, dtype_of<T>)) {
    return map<kOp, T>;
  } else {
    return nullptr;
  }
}

template <class To, class From>
constexpr MapKernel conversion_for() {
  if constexpr (std::is_same_v<To, From>) {
    return map<Op::Copy, To>;
  } else {
    return convert_row<To, From>;
  }
}

template <class T, class... From, int... kOp>
void install_dtype(std::integer_sequence<int, kOp...> /*ops*/) {
  constexpr int kDType = static_cast<int>(dtype_of<T>);
  static constexpr MapKernel kMaps[] = {map_for<static_cast<Op>(kOp), T>()...};
  for (int op = 0; op < kOpCount; ++op) active.map[op][kDType] = kMaps[op];
  ((active.convert[kDType][static_cast<int>(dtype_of<From>)] = conversion_for<T, From>()), ...);
}

template <class... T>
void install_dtypes() {
  (install_dtype<T, T...>(std::make_integer_sequence<int, kOpCount>()), ...);
}

void install() { install_dtypes<bool, int32_t, int64_t, float, double>(); }

}  // namespace
}  // namespace finegrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace finegrad::kernels {
HWY_EXPORT(install);
void install_maps() { HWY_DYNAMIC_DISPATCH(install)(); }
}  // namespace finegrad::kernels
#endif
