// The kernels that add products to rows, or to each row's total.
#include "finegrad/kernels/multiply_add.h"

#include "finegrad/kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "finegrad/kernels/simd/multiply_add.cpp"
#include <hwy/foreach_target.h>

#include "finegrad/kernels/simd/merge-inl.h"

HWY_BEFORE_NAMESPACE();
namespace finegrad::kernels::HWY_NAMESPACE {
namespace {

template <class T, bool kUniform>
struct Factors {
  const T* x;
  const T* y;
  T repeated;

  template <class P>
  HWY_INLINE P product(int64_t i) const {
    return P::load(x + i) * (kUniform ? P(repeated) : P::load(y + i));
  }
};

template <class T, bool kUniform>
struct AddStep {
  T* out;
  Factors<T, kUniform> factors;

  template <class P>
  HWY_INLINE void at(int64_t i) const {
    (P::load(out + i) + factors.template product<P>(i)).store(out + i);
  }
};

template <class T, bool kUniform>
HWY_INLINE void add_total(T* out, const Factors<T, kUniform>& factors, int64_t n) {
  using P = Pack<T, kMedium<T>>;
  using One = Pack<T, 1>;
  constexpr int64_t kLanes = P::kCount;
  P a(0), b(0), c(0), d(0);
  int64_t i = 0;
  for (; i + 4 * kLanes <= n; i += 4 * kLanes) {
    a = a + factors.template product<P>(i);
    b = b + factors.template product<P>(i + kLanes);
    c = c + factors.template product<P>(i + 2 * kLanes);
    d = d + factors.template product<P>(i + 3 * kLanes);
  }
  for (; i + kLanes <= n; i += kLanes) a = a + factors.template product<P>(i);
  One total = merge_lanes<Merge<Write::Sum>>((a + b) + (c + d));
  for (; i < n; ++i) total = total + factors.template product<One>(i);
  (One::load(out) + total).store(out);
}

template <class T>
HWY_INLINE T* row(const Rows& of, int64_t r) {
  return static_cast<T*>(of.base) +
         (of.rows.table != nullptr ? of.rows.table[r] : r * of.rows.stride);
}

// The arguments are copies, which the stores cannot change.
template <class T, bool kUniform, bool kTotals>
HWY_INLINE void run(Rows out, Rows x, Rows y, int64_t columns) {
  for (int64_t r = 0; r < out.rows.count; ++r) {
    const T* second = row<T>(y, r);
    const Factors<T, kUniform> factors{row<T>(x, r), second, *second};
    if constexpr (kTotals) {
      add_total(row<T>(out, r), factors, columns);
    } else {
      for_each_pack<T>(0, columns, AddStep<T, kUniform>{row<T>(out, r), factors});
    }
  }
}

template <class T>
void multiply_rows(const Rows& out, const Rows& x, const Rows& y, int64_t columns) {
  if (out.stride == 0) {
    return y.stride == 0 ? run<T, true, true>(out, x, y, columns)
                         : run<T, false, true>(out, x, y, columns);
  }
  return y.stride == 0 ? run<T, true, false>(out, x, y, columns)
                       : run<T, false, false>(out, x, y, columns);
}

void install() {
  multiply_add[static_cast<int>(DType::Float32)] = multiply_rows<float>;
  multiply_add[static_cast<int>(DType::Float64)] = multiply_rows<double>;
}

}  // namespace
}  // namespace finegrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace finegrad::kernels {
constinit MultiplyAddKernel multiply_add[kDTypeCount] = {};
HWY_EXPORT(install);
void install_multiply_add() { HWY_DYNAMIC_DISPATCH(install)(); }
}  // namespace finegrad::kernels
#endif
