// The activation table's columns as functions of packs.
#if defined(FINEGRAD_SIMD_ACTIVATIONS) == defined(HWY_TARGET_TOGGLE)
#ifdef FINEGRAD_SIMD_ACTIVATIONS
#undef FINEGRAD_SIMD_ACTIVATIONS
#else
#define FINEGRAD_SIMD_ACTIVATIONS
#endif

#include "finegrad/kernels/neurons.h"
#include "finegrad/kernels/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace finegrad::kernels::HWY_NAMESPACE {

template <class P>
HWY_INLINE P clip(P z, Like<P> limit) {
  return where(z > limit, limit, where(z < -limit, -limit, z));
}

template <class P>
HWY_INLINE typename P::M within(P z, Like<P> limit) {
  return abs(z) <= limit;
}

// The op table's tanh would take a quarter of a pass. This minimax ratio of polynomials takes a
// third of its time, and is good to 6 units in the last place.
template <int N>
HWY_INLINE Pack<float, N> quick_tanh(Pack<float, N> x) {
  using P = Pack<float, N>;
  constexpr std::array kAbove = {1.0f, 0.133839804f, 0.00349899624f, 2.06612653e-5f,
                                 1.34198259e-8f};
  constexpr std::array kBelow = {1.0f, 0.467173019f, 0.025890207f, 0.000329103864f, 7.80473098e-7f};
  const P square = hn::Min((x * x).raw, P(81).raw);
  P above = kAbove[4];
  P below = kBelow[4];
#pragma GCC unroll 4
  for (int i = 3; i >= 0; --i) {
    above = mul_add(above, square, kAbove[i]);
    below = mul_add(below, square, kBelow[i]);
  }
  const P ratio = x * above / below;
  return where(abs(ratio) > 1, copysign(P(1), x), ratio);
}

template <int N>
HWY_INLINE Pack<double, N> quick_tanh(Pack<double, N> x) {
  return tanh(x);
}

template <Activation kActivation>
struct ActivationRow;

#define FINEGRAD_ACTIVATION(Enum, name, Reads, value, gradient)                 \
  template <>                                                                   \
  struct ActivationRow<Activation::Enum> {                                      \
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

}  // namespace finegrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
