// Elementary functions of packs. The floating-point ones are good to a few units in the last place
// over the whole range, and follow C at NaN, the infinities and the signed zeros.
#if defined(FINEGRAD_SIMD_MATH) == defined(HWY_TARGET_TOGGLE)
#ifdef FINEGRAD_SIMD_MATH
#undef FINEGRAD_SIMD_MATH
#else
#define FINEGRAD_SIMD_MATH
#endif

#include <array>
#include <cmath>
#include <numbers>

#include "finegrad/kernels/scalar_math.h"
#include "finegrad/kernels/simd/pack-inl.h"
#include "finegrad/kernels/simd/series.h"

HWY_BEFORE_NAMESPACE();
namespace finegrad::kernels::HWY_NAMESPACE {

template <class P>
using FormatOf = Format<typename P::Type>;
template <class P>
using BitsOf = Pack<typename FormatOf<P>::Bits, P::kCount>;

template <class To, class From>
HWY_INLINE To cast_bits(From x) {
  return hn::BitCast(typename To::D(), x.raw);
}

template <class P>
HWY_INLINE P abs(P x) {
  if constexpr (P::kReal) {
    return hn::Abs(x.raw);
  } else {
    return where(x < 0, -x, x);
  }
}

// Zero for NaN.
template <class P>
HWY_INLINE P sign(P x) {
  return where(x > 0, 1, where(x < 0, -1, 0));
}

template <class P>
HWY_INLINE P copysign(P x, P y) {
  return hn::CopySign(x.raw, y.raw);
}

template <class P>
HWY_INLINE P sqrt(P x) {
  return hn::Sqrt(x.raw);
}

template <class P>
HWY_INLINE typename P::M isinf(P x) {
  if constexpr (P::kReal) {
    return abs(x) == FormatOf<P>::kInfinity;
  } else {
    return P(1) == 0;
  }
}

// Half to even. Highway's roundings differ between targets just below one half and at -0.
template <class P>
HWY_INLINE P round(P x) {
  if constexpr (P::kReal) {
    const P size = abs(x);
    const P whole = FormatOf<P>::kWhole;
    return copysign(where(size < whole, size + whole - whole, size), x);
  } else {
    return x;
  }
}

template <class P>
HWY_INLINE P floor(P x) {
  const P nearest = round(x);
  return nearest - where(nearest > x, 1, 0);
}

template <class P>
HWY_INLINE P ceil(P x) {
  return -floor(-x);
}

template <class P>
HWY_INLINE P trunc(P x) {
  if constexpr (P::kReal) {
    return copysign(floor(abs(x)), x);
  } else {
    return x;
  }
}

// The sum of c[i] x^i. The even and odd terms are two chains, which halves the latency.
template <class P, class T, size_t kTerms>
HWY_INLINE P polynomial(P x, const std::array<T, kTerms>& c) {
  const P square = x * x;
  P chains[2];
  chains[(kTerms - 1) % 2] = c[kTerms - 1];
  chains[kTerms % 2] = c[kTerms - 2];
#pragma GCC unroll 32
  for (size_t i = kTerms - 2; i > 0; --i) {
    chains[(i - 1) % 2] = mul_add(chains[(i - 1) % 2], square, c[i - 1]);
  }
  return mul_add(chains[1], x, chains[0]);
}

// x = k * step + rest, for the nearest integer k.
template <class P>
struct Reduced {
  P shifted;  // k + kShifter, whose low bits are k
  P rest;
};

// `step` comes in parts so short that their products with k are exact, all but the last.
template <class P, class T, size_t kParts>
HWY_INLINE Reduced<P> reduce(P x, double inverse, const std::array<T, kParts>& step) {
  const P shifted = mul_add(x, inverse, FormatOf<P>::kShifter);
  const P k = shifted - FormatOf<P>::kShifter;
#pragma GCC unroll 4
  for (size_t i = 0; i < kParts; ++i) x = mul_add(k, -step[i], x);
  return {shifted, x};
}

// 2^(k + offset), which must be a normal number.
template <class P>
HWY_INLINE P power_of_two(P shifted, int offset = 0) {
  const BitsOf<P> biased = cast_bits<BitsOf<P>>(shifted) + (FormatOf<P>::kBias + offset);
  return cast_bits<P>(BitsOf<P>(hn::ShiftLeft<FormatOf<P>::kMantissa>(biased.raw)));
}

// e^x = 2^k (1 + rest)
template <class P>
HWY_INLINE Reduced<P> split_exp(P x) {
  const auto [shifted, r] = reduce(x, std::numbers::log2e, FormatOf<P>::kLn2);
  return {shifted, mul_add(r * r, polynomial(r, FormatOf<P>::kExp), r)};
}

template <class P>
HWY_INLINE P exp(P x) {
  using F = FormatOf<P>;
  // Lanes that give zero compute e^0 instead, since an underflow is slow on some CPUs.
  const auto vanishes = x < F::kExpMin;
  const auto [shifted, rest] = split_exp(where(vanishes, 0, where(x > F::kExpMax, F::kExpMax, x)));
  // 2^k may be out of range when the result is not, so it comes in two factors.
  const P half = mul_add(shifted - F::kShifter, 0.5, F::kShifter);
  const P first = power_of_two(half);
  const P second = power_of_two(shifted - half + F::kShifter);
  return where(vanishes, 0, mul_add(rest, first, first) * second);
}

template <class P>
HWY_INLINE P expm1(P x) {
  using F = FormatOf<P>;
  const auto [shifted, rest] = split_exp(where(x < -40, -40, where(x > F::kExpMax, F::kExpMax, x)));
  const P half = power_of_two(shifted, -1);
  return where(abs(x) < F::kEpsilon / 2, x, mul_add(half, rest, half - 0.5) * 2);
}

template <class P>
HWY_INLINE P tanh(P x) {
  const P size = abs(x);
  const auto [shifted, rest] = split_exp(where(size > 20, 40, size + size));
  const P scale = power_of_two(shifted);
  const P less_one = mul_add(scale, rest, scale - 1);
  return copysign(less_one / (less_one + 2), x);
}

template <class P>
HWY_INLINE P sigmoid(P x) {
  const P small = exp(-abs(x));
  return where(x < 0, small, 1) / (1 + small);
}

// log(x) + correction, where a correction is far below one and is ignored unless 0 < x < infinity.
template <class P>
HWY_INLINE P corrected_log(P x, Like<P> correction) {
  using F = FormatOf<P>;
  using Bits = BitsOf<P>;
  const auto subnormal = x < F::kSmallest;
  // x = 2^k (1 + f), with 1 + f between the square roots of a half and of two.
  const Bits lowest = cast_bits<Bits>(P(std::numbers::sqrt2 / 2));
  const Bits moved =
      cast_bits<Bits>(where(subnormal, x * F::kWhole, x)) + (cast_bits<Bits>(P(1)) - lowest);
  const P f = cast_bits<P>((moved & F::kMantissaMask) + lowest) - 1;
  const P exponent = cast_bits<P>(Bits(hn::ShiftRight<F::kMantissa>(moved.raw))) | F::kWhole;
  const P k = exponent - (F::kWhole + F::kBias) - where(subnormal, F::kMantissa, 0);
  // log(1 + f) = 2 atanh(s), arranged so that the largest term, f, is exact.
  const P s = f / (2 + f);
  const P half_square = 0.5 * f * f;
  const P tail = mul_add(s * s, polynomial(s * s, F::kAtanh), half_square);
  const P small = mul_add(s, tail, mul_add(k, F::kLn2[1], correction)) - half_square;
  const P result = mul_add(k, F::kLn2[0], small + f);
  const P special = where(x == 0, -F::kInfinity, where(x < 0, F::kNan, x));
  return where((x > 0) & (x < F::kInfinity), result, special);
}

template <class P>
HWY_INLINE P log(P x) {
  return corrected_log(x, 0);
}

template <class P>
HWY_INLINE P log1p(P x) {
  const P sum = 1 + x;
  return where(sum == 1, x, corrected_log(sum, (x - (sum - 1)) / sum));
}

// sin(x + quarters * pi / 2), for 0 <= x < kTrigMax.
template <class P>
HWY_INLINE P shifted_sin(P x, int quarters) {
  using F = FormatOf<P>;
  using Bits = BitsOf<P>;
  const auto [shifted, r] = reduce(x, 2 / std::numbers::pi, F::kHalfPi);
  const Bits quadrant = cast_bits<Bits>(shifted) + quarters;
  const P square = r * r;
  const P sine = mul_add(r * square, polynomial(square, F::kSin), r);
  const P cosine = mul_add(square, polynomial(square, F::kCos), 1);
  const typename P::M odd{hn::RebindMask(typename P::D(), ((quadrant & 1) == 1).raw)};
  const Bits negative = hn::ShiftLeft<8 * sizeof(typename P::Type) - 2>((quadrant & 2).raw);
  return where(odd, cosine, sine) ^ cast_bits<P>(negative);
}

template <class P>
HWY_INLINE P sin(P x) {
  const P result = shifted_sin(abs(x), 0) ^ (x & -0.0);
  const auto near = abs(x) < FormatOf<P>::kTrigMax;
  if (HWY_LIKELY(all(near))) return result;
  return where(near, result, by_lane(std::sin, x));
}

template <class P>
HWY_INLINE P cos(P x) {
  const P result = shifted_sin(abs(x), 1);
  const auto near = abs(x) < FormatOf<P>::kTrigMax;
  if (HWY_LIKELY(all(near))) return result;
  return where(near, result, by_lane(std::cos, x));
}

template <class P>
HWY_INLINE P erf(P x) {
  if constexpr (std::is_same_v<typename P::Type, float>) {
    const P size = abs(x);
    const P near = mul_add(size, polynomial(x * x, kErfNear), size);
    const auto [shifted, rest] = split_exp(polynomial(where(size > 4, 3, size - 1), kErfFar));
    const P scale = power_of_two(shifted);
    return copysign(where(size < 1, near, 1 - mul_add(scale, rest, scale)), x);
  } else {
    return by_lane(std::erf, x);
  }
}

template <class T>
HWY_NOINLINE T power_of_lane(T x, T y);

// The usual exponents are plain arithmetic. Mixed lanes come back here one by one, so that a
// result does not depend on its neighbours.
template <class P>
HWY_INLINE P pow(P x, Like<P> y) {
  if (all(y == 2)) return x * x;
  if constexpr (P::kReal) {
    const auto unusual = (y != 2) & (y != 3) & (abs(y) != 1) & (abs(y) != 0.5);
    if (all(unusual)) return by_lane(std::pow, x, y);
    if (all(y == 1)) return x;
    if (all(y == 3)) return x * x * x;
    if (all(y == -1)) return 1 / x;
    if (all((y == 0.5) & (x > 0))) return sqrt(x);
    if (all((y == -0.5) & (x > 0))) return 1 / sqrt(x);
    if constexpr (P::kCount == 1) {
      return by_lane(std::pow, x, y);
    } else {
      return by_lane(power_of_lane, x, y);
    }
  } else {
    return by_lane(integer_power, x, y);
  }
}

template <class T>
HWY_NOINLINE T power_of_lane(T x, T y) {
  return hn::GetLane(pow(Pack<T, 1>(x), y).raw);
}

}  // namespace finegrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
