// The activation table as functions of one number and of a row.
#include "finegrad/kernels/neurons.h"
#include "finegrad/kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "finegrad/kernels/simd/neuron_activations.cpp"
#include <hwy/foreach_target.h>

#include "finegrad/kernels/simd/activations-inl.h"

HWY_BEFORE_NAMESPACE();
namespace finegrad::kernels::HWY_NAMESPACE {
namespace {

template <class F, class T>
struct Loops {
  using One = Pack<T, 1>;
  using P = Pack<T, kMedium<T>>;

  static T of_one(T total) { return hn::GetLane(F::of(One(total)).raw); }
  static T back_one(T total, T result, T grad) {
    return hn::GetLane(F::back(One(total), One(result), One(grad)).raw);
  }
  static void of_row(int64_t lanes, const T* totals, T* results) {
    for (int64_t i = 0; i < lanes; i += P::kCount) F::of(P::load(totals + i)).store(results + i);
  }
  static void back_row(int64_t lanes, const T* totals, const T* results, T* grads) {
    for (int64_t i = 0; i < lanes; i += P::kCount) {
      F::back(P::load(totals + i), P::load(results + i), P::load(grads + i)).store(grads + i);
    }
  }
};

template <Activation kActivation, class T>
void install_one() {
  using L = Loops<ActivationRow<kActivation>, T>;
  active_neurons<T>.activations[static_cast<int>(kActivation)] = {L::of_one, L::back_one, L::of_row,
                                                                  L::back_row};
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
