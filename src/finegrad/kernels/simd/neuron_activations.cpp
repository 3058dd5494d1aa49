// The activation table as loops over consecutive elements.
#include "finegrad/kernels/neurons.h"
#include "finegrad/kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "finegrad/kernels/simd/neuron_activations.cpp"
#include <hwy/foreach_target.h>

#include "finegrad/kernels/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace finegrad::kernels::HWY_NAMESPACE {
namespace {

template <class P>
HWY_INLINE P clip(P z, Like<P> limit) {
  return where(z > limit, limit, where(z < -limit, -limit, z));
}

template <class P>
HWY_INLINE typename P::M within(P z, Like<P> limit) {
  return abs(z) <= limit;
}

template <Activation kActivation>
struct Formula;

#define FINEGRAD_ACTIVATION(Enum, name, Reads, value, gradient)                 \
  template <>                                                                   \
  struct Formula<Activation::Enum> {                                            \
    template <class P>                                                          \
    static HWY_INLINE P of(P z) {                                               \
      return value;                                                             \
    }                                                                           \
    template <class P>                                                          \
    static HWY_INLINE P back([[maybe_unused]] P z, [[maybe_unused]] P r, P g) { \
      return gradient;                                                          \
    }                                                                           \
  };
#include "finegrad/kernels/activation_table.inc"

// The last vector of a run may be partly another thread's, so only its own lanes are touched.
template <class P>
HWY_INLINE P load_first(const typename P::Type* from, int64_t count) {
  if (count >= P::kCount) return P::load(from);
#if HWY_MEM_OPS_MIGHT_FAULT
  typename P::Type lanes[P::kCount] = {};
  for (int64_t i = 0; i < count; ++i) lanes[i] = from[i];
  return P::load(lanes);
#else
  return hn::MaskedLoad(hn::FirstN(typename P::D(), count), typename P::D(), from);
#endif
}

template <class P>
HWY_INLINE void store_first(P x, typename P::Type* to, int64_t count) {
  if (count >= P::kCount) return x.store(to);
  typename P::Type lanes[P::kCount];
  x.store(lanes);
#pragma GCC unroll 16
  for (int64_t i = 0; i < P::kCount - 1; ++i) {
    if (i < count) to[i] = lanes[i];
  }
}

template <class F, class T>
void activate(int64_t count, const T* totals, T* results) {
  using P = Pack<T, kFull<T>>;
  for (int64_t i = 0; i < count; i += P::kCount) {
    store_first(F::of(load_first<P>(totals + i, count - i)), results + i, count - i);
  }
}

template <class F, class T>
void differentiate(int64_t count, const T* totals, const T* results, T* grads) {
  using P = Pack<T, kFull<T>>;
  for (int64_t i = 0; i < count; i += P::kCount) {
    const int64_t left = count - i;
    store_first(F::back(load_first<P>(totals + i, left), load_first<P>(results + i, left),
                        load_first<P>(grads + i, left)),
                grads + i, left);
  }
}

template <Activation kActivation, class T>
void install_one() {
  active_neurons<T>.activate[static_cast<int>(kActivation)] = activate<Formula<kActivation>, T>;
  active_neurons<T>.differentiate[static_cast<int>(kActivation)] =
      differentiate<Formula<kActivation>, T>;
}

void install() {
#define FINEGRAD_ACTIVATION(Enum, ...)    \
  install_one<Activation::Enum, float>(); \
  install_one<Activation::Enum, double>();
#include "finegrad/kernels/activation_table.inc"
}

}  // namespace
}  // namespace finegrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace finegrad::kernels {
HWY_EXPORT(install);
void install_neuron_activations() { HWY_DYNAMIC_DISPATCH(install)(); }
}  // namespace finegrad::kernels
#endif
