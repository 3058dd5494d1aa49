// Merges rows and squares of values into memory by a `Write`: the pieces of the tile kernels.
#if defined(FINEGRAD_SIMD_MERGE) == defined(HWY_TARGET_TOGGLE)
#ifdef FINEGRAD_SIMD_MERGE
#undef FINEGRAD_SIMD_MERGE
#else
#define FINEGRAD_SIMD_MERGE
#endif

#include "finegrad/kernels/op.h"
#include "finegrad/kernels/simd/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace finegrad::kernels::HWY_NAMESPACE {

template <Write kWrite>
struct Merge {
  static constexpr bool kOrdered = kWrite == Write::Store || kWrite == Write::Add;

  template <class P>
  static HWY_INLINE P merge(P held, P value) {
    if constexpr (kWrite == Write::Store) return value;
    if constexpr (kWrite == Write::Product) return held * value;
    if constexpr (kWrite == Write::Max) return maximum(held, value);
    if constexpr (kWrite == Write::Min) return minimum(held, value);
    return held + value;
  }

  template <class P>
  static HWY_INLINE void into(typename P::Type* to, P value) {
    if constexpr (kWrite != Write::Store) value = merge(P::load(to), value);
    value.store(to);
  }

  template <class T>
  static HWY_INLINE void element(T* to, const T* from) {
    if constexpr (kWrite == Write::Store) {
      *to = *from;
    } else {
      into(to, Pack<T, 1>::load(from));
    }
  }
};
using Copy = Merge<Write::Store>;

template <class W, class T>
struct MergeStep {
  T* to;
  const T* from;

  template <class P>
  HWY_INLINE void at(int64_t i) const {
    W::into(to + i, P::load(from + i));
  }
};

template <class T>
struct FillStep {
  T* to;
  T value;

  template <class P>
  HWY_INLINE void at(int64_t i) const {
    P(value).store(to + i);
  }
};

// Takes a contiguous row, four vectors at a time while it can.
template <class T, class Step>
HWY_INLINE void run_row(int64_t n, const Step& step) {
  int64_t i = 0;
  for (; i + 4 * kFull<T> <= n; i += 4 * kFull<T>) {
#pragma GCC unroll 4
    for (int64_t j = 0; j < 4; ++j) step.template at<Pack<T, kFull<T>>>(i + j * kFull<T>);
  }
  if (i < n) for_each_pack<T>(i, n, step);
}

inline constexpr int64_t kFoldBlock = 64;

// Merges `count` packs, `stride` apart, in four chains.
template <class W, class P>
HWY_INLINE P fold_block(const typename P::Type* from, int64_t count, int64_t stride) {
  P total = P::load(from);
  int64_t i = 1;
  if (count >= 4) {
    P others[3] = {P::load(from + stride), P::load(from + 2 * stride), P::load(from + 3 * stride)};
    for (i = 4; i + 4 <= count; i += 4) {
      total = W::merge(total, P::load(from + i * stride));
#pragma GCC unroll 3
      for (int64_t j = 0; j < 3; ++j) {
        others[j] = W::merge(others[j], P::load(from + (i + j + 1) * stride));
      }
    }
    total = W::merge(W::merge(total, others[0]), W::merge(others[1], others[2]));
  }
  for (; i < count; ++i) total = W::merge(total, P::load(from + i * stride));
  return total;
}

// Merges any number of packs by halves, so that rounding errors grow only with its logarithm.
template <class W, class P>
HWY_NOINLINE void fold_halves(P& total, const typename P::Type* from, int64_t count,
                              int64_t stride) {
  if (count <= kFoldBlock) {
    total = fold_block<W, P>(from, count, stride);
    return;
  }
  const int64_t half = count / 8 * 4;
  P second;
  fold_halves<W>(total, from, half, stride);
  fold_halves<W>(second, from + half * stride, count - half, stride);
  total = W::merge(total, second);
}

template <class W, class P>
HWY_INLINE P fold(const typename P::Type* from, int64_t count, int64_t stride) {
  if (HWY_LIKELY(count <= kFoldBlock)) return fold_block<W, P>(from, count, stride);
  P total;
  fold_halves<W>(total, from, count, stride);
  return total;
}

// Merges a contiguous row into one element.
template <class W, class T>
HWY_INLINE void reduce_row(T* to, const T* from, int64_t n) {
  using P = Pack<T, kMedium<T>>;
  using One = Pack<T, 1>;
  One total = One::load(to);
  int64_t i = 0;
  if constexpr (!W::kOrdered) {
    if (n >= P::kCount) {
      i = n & -P::kCount;
      total = W::merge(total, merge_lanes<W>(fold<W, P>(from, n / P::kCount, P::kCount)));
    }
  }
#pragma GCC unroll 4
  for (; i < n; ++i) total = W::merge(total, One::load(from + i));
  total.store(to);
}

// Merges all rows of a tile into one, column by column.
template <class W, class T>
struct FoldStep {
  T* to;
  const T* tile;
  int64_t rows;
  int64_t width;

  template <class P>
  HWY_INLINE void at(int64_t i) const {
    W::into(to + i, fold<W, P>(tile + i, rows, width));
  }
};

// The lanes on a side of the squares that are transposed in registers.
template <class T>
inline constexpr int kSquare = sizeof(T) == 1 ? 1 : kShort<T>;

// Merges the transpose of the square whose lines start at `from` into those that start at `to`.
template <class W, class T>
HWY_INLINE void transpose_square(T* const* to, const T* const* from) {
  constexpr int kSide = kSquare<T>;
  using P = Pack<T, kSide>;
  P lines[kSide];
#pragma GCC unroll 4
  for (int i = 0; i < kSide; ++i) lines[i] = P::load(from[i]);
  if constexpr (kSide != 1) {
#pragma GCC unroll 2
    for (int round = 1; round < kSide; round *= 2) {
      P zipped[kSide];
#pragma GCC unroll 2
      for (int i = 0; i < kSide / 2; ++i) {
        zipped[2 * i] = zip<false>(lines[i], lines[i + kSide / 2]);
        zipped[2 * i + 1] = zip<true>(lines[i], lines[i + kSide / 2]);
      }
#pragma GCC unroll 4
      for (int i = 0; i < kSide; ++i) lines[i] = zipped[i];
    }
  }
#pragma GCC unroll 4
  for (int i = 0; i < kSide; ++i) W::into(to[i], lines[i]);
}

}  // namespace finegrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
