// A Highway vector that reads like a number, so that one formula serves every dtype and width.
// Like all -inl.h files, this is compiled once for each target.
#if defined(FINEGRAD_SIMD_PACK) == defined(HWY_TARGET_TOGGLE)
#ifdef FINEGRAD_SIMD_PACK
#undef FINEGRAD_SIMD_PACK
#else
#define FINEGRAD_SIMD_PACK
#endif

#include <hwy/highway.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

HWY_BEFORE_NAMESPACE();
namespace finegrad::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// GCC does not apply the target's pragma to a friend that is defined in its class.
#define FINEGRAD_FRIEND friend HWY_ATTR HWY_INLINE

// A bool is a byte that holds 0 or 1.
template <class T>
using Lane = std::conditional_t<std::is_same_v<T, bool>, int8_t, T>;

// The lanes in a full vector, and in those of 256 and 128 bits if it is that wide. Sums across
// lanes use the medium one, which more short rows fill.
template <class T>
inline constexpr int kFull = HWY_LANES(Lane<T>);
template <class T>
inline constexpr int kMedium = HWY_MIN(kFull<T>, int{32 / sizeof(T)});
template <class T>
inline constexpr int kShort = HWY_MIN(kFull<T>, int{16 / sizeof(T)});

template <class T, int N>
using Tag = hn::CappedTag<Lane<T>, N>;

template <class T, int N>
struct Mask {
  hn::Mask<Tag<T, N>> raw;

  FINEGRAD_FRIEND Mask operator&(Mask a, Mask b) { return {hn::And(a.raw, b.raw)}; }
  FINEGRAD_FRIEND Mask operator|(Mask a, Mask b) { return {hn::Or(a.raw, b.raw)}; }
  FINEGRAD_FRIEND Mask operator^(Mask a, Mask b) { return {hn::Xor(a.raw, b.raw)}; }
  FINEGRAD_FRIEND Mask operator!(Mask a) { return {hn::Not(a.raw)}; }
  FINEGRAD_FRIEND bool all(Mask a) { return hn::AllTrue(Tag<T, N>(), a.raw); }

  HWY_INLINE void store(bool* to) const {
    using Unsigned = hwy::MakeUnsigned<Lane<T>>;
    const Tag<Unsigned, N> wide;
    const hn::Rebind<uint8_t, Tag<T, N>> bytes;
    const auto ones = hn::IfThenElseZero(hn::RebindMask(wide, raw), hn::Set(wide, Unsigned{1}));
    if constexpr (sizeof(T) == 1) {
      hn::StoreU(ones, bytes, reinterpret_cast<uint8_t*>(to));
    } else {
      hn::StoreU(hn::TruncateTo(bytes, ones), bytes, reinterpret_cast<uint8_t*>(to));
    }
  }
};

// N lanes of T. Integers wrap; for bool, + is `or` and * is `and`.
template <class T, int N>
struct Pack {
  using Type = T;
  using D = Tag<T, N>;
  using M = Mask<T, N>;
  static constexpr int kCount = N;
  static constexpr bool kBool = std::is_same_v<T, bool>;
  static constexpr bool kReal = std::is_floating_point_v<T>;

  hn::Vec<D> raw;

  Pack() = default;
  HWY_INLINE Pack(hn::Vec<D> vector) : raw(vector) {}
  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  HWY_INLINE Pack(Number number) : raw(hn::Set(D(), static_cast<Lane<T>>(number))) {}

  static HWY_INLINE Pack load(const T* from) {
    return hn::LoadU(D(), reinterpret_cast<const Lane<T>*>(from));
  }
  HWY_INLINE void store(T* to) const { hn::StoreU(raw, D(), reinterpret_cast<Lane<T>*>(to)); }

  FINEGRAD_FRIEND Pack operator+(Pack a, Pack b) {
    if constexpr (kBool) return a | b;
    return hn::Add(a.raw, b.raw);
  }
  FINEGRAD_FRIEND Pack operator*(Pack a, Pack b) {
    if constexpr (kBool) {
      return a & b;
    } else {
      return hn::Mul(a.raw, b.raw);
    }
  }
  FINEGRAD_FRIEND Pack operator-(Pack a, Pack b) { return hn::Sub(a.raw, b.raw); }
  FINEGRAD_FRIEND Pack operator/(Pack a, Pack b) { return hn::Div(a.raw, b.raw); }
  FINEGRAD_FRIEND Pack operator-(Pack a) { return hn::Neg(a.raw); }
  FINEGRAD_FRIEND Pack operator&(Pack a, Pack b) { return hn::And(a.raw, b.raw); }
  FINEGRAD_FRIEND Pack operator|(Pack a, Pack b) { return hn::Or(a.raw, b.raw); }
  FINEGRAD_FRIEND Pack operator^(Pack a, Pack b) { return hn::Xor(a.raw, b.raw); }
  FINEGRAD_FRIEND Pack operator~(Pack a) { return a ^ (kBool ? 1 : -1); }

  FINEGRAD_FRIEND M operator==(Pack a, Pack b) { return {hn::Eq(a.raw, b.raw)}; }
  // Highway's own is false for NaN on some targets.
  FINEGRAD_FRIEND M operator!=(Pack a, Pack b) { return !(a == b); }
  FINEGRAD_FRIEND M operator<(Pack a, Pack b) { return {hn::Lt(a.raw, b.raw)}; }
  FINEGRAD_FRIEND M operator>(Pack a, Pack b) { return b < a; }
  FINEGRAD_FRIEND M operator<=(Pack a, Pack b) {
    if constexpr (kReal) {
      return {hn::Le(a.raw, b.raw)};
    } else {
      return !(b < a);
    }
  }
  FINEGRAD_FRIEND M operator>=(Pack a, Pack b) { return b <= a; }

  // a * b + c, in one rounding where the CPU can.
  FINEGRAD_FRIEND Pack mul_add(Pack a, Pack b, Pack c) { return hn::MulAdd(a.raw, b.raw, c.raw); }

  FINEGRAD_FRIEND M isnan(Pack a) { return !M{hn::Eq(a.raw, a.raw)}; }

  // NaN wins, and `a` wins a tie.
  FINEGRAD_FRIEND Pack maximum(Pack a, Pack b) { return where((a < b) | isnan(b), b, a); }
  FINEGRAD_FRIEND Pack minimum(Pack a, Pack b) { return where((a > b) | isnan(b), b, a); }
};

#undef FINEGRAD_FRIEND

// A parameter of this type takes no part in deduction, so it also accepts a number.
template <class P>
using Like = std::type_identity_t<P>;

template <class T, int N>
HWY_INLINE Pack<T, N> where(Mask<T, N> mask, Like<Pack<T, N>> yes, Like<Pack<T, N>> no) {
  return hn::IfThenElse(mask.raw, yes.raw, no.raw);
}

// The mask for lanes of T that are as many as `bools`.
template <class T, int N>
HWY_INLINE Mask<T, N> to_mask(Pack<bool, N> bools) {
  using D = Tag<T, N>;
  const Tag<hwy::MakeUnsigned<Lane<T>>, N> wide;
  const auto bytes = hn::BitCast(Tag<uint8_t, N>(), bools.raw);
  auto flags = hn::Zero(wide);
  if constexpr (sizeof(T) == 1) {
    flags = bytes;
  } else if constexpr (sizeof(T) == 4) {
    flags = hn::PromoteTo(wide, bytes);
  } else {
    flags = hn::PromoteTo(wide, hn::PromoteTo(hn::Rebind<uint32_t, D>(), bytes));
  }
  return {hn::RebindMask(D(), hn::Eq(flags, hn::Set(wide, 1)))};
}

template <class T, int N>
HWY_INLINE Pack<T, N> by_lane(Like<T (*)(T)> f, Pack<T, N> x) {
  T xs[N];
  x.store(xs);
  for (T& lane : xs) lane = f(lane);
  return Pack<T, N>::load(xs);
}

template <class T, int N>
HWY_INLINE Pack<T, N> by_lane(Like<T (*)(T, T)> f, Pack<T, N> x, Pack<T, N> y) {
  T xs[N];
  T ys[N];
  x.store(xs);
  y.store(ys);
  for (int i = 0; i < N; ++i) xs[i] = f(xs[i], ys[i]);
  return Pack<T, N>::load(xs);
}

// Combines the lanes of `x` in pairs with `F::merge`, until kLeft remain.
template <class F, int kLeft = 1, class T, int N>
HWY_INLINE Pack<T, kLeft> merge_lanes(Pack<T, N> x) {
  if constexpr (N == kLeft) {
    return x;
  } else {
    using Half = Pack<T, N / 2>;
    const typename Half::D half;
    // Unqualified, here and in `zip`, because the scalar target does not declare them all.
    const Half merged = F::merge(Half(LowerHalf(half, x.raw)), Half(UpperHalf(half, x.raw)));
    return merge_lanes<F, kLeft>(merged);
  }
}

// The lanes of two short packs in turn: those of their lower halves, or of their upper halves.
template <bool kUpper, class P>
HWY_INLINE P zip(P x, P y) {
  if constexpr (kUpper) return InterleaveUpper(typename P::D(), x.raw, y.raw);
  return InterleaveLower(typename P::D(), x.raw, y.raw);
}

// Covers [i, n) with calls `step.at<P>(i)`: full vectors, a short one, then single lanes. Nothing
// is masked, so no access passes the end and the next op's loads match these stores.
template <class T, class Step>
HWY_INLINE void for_each_pack(int64_t i, int64_t n, const Step& step) {
  if constexpr (kFull<T> != 1) {
    if (n - i >= kShort<T>) {
      for (; i + kFull<T> <= n; i += kFull<T>) step.template at<Pack<T, kFull<T>>>(i);
      if constexpr (kShort<T> != kFull<T>) {
#pragma GCC unroll 1
        for (; i + kShort<T> <= n; i += kShort<T>) step.template at<Pack<T, kShort<T>>>(i);
      }
    }
  }
#pragma GCC unroll 1
  for (; i < n; ++i) step.template at<Pack<T, 1>>(i);
}

}  // namespace finegrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
