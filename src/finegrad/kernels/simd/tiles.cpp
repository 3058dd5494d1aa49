// The kernels that move a tile from and to strided or indexed memory. Both directions try the same
// shapes in turn: one line, a few columns, a transpose, and then row by row.
#include <algorithm>
#include <cstdlib>
#include <utility>

#include "finegrad/kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "finegrad/kernels/simd/tiles.cpp"
#include <hwy/foreach_target.h>

#include "finegrad/kernels/simd/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace finegrad::kernels::HWY_NAMESPACE {
namespace {

HWY_INLINE int64_t position(const Axis& axis, int64_t i) {
  return axis.table != nullptr ? axis.table[i] : i * axis.stride;
}

HWY_INLINE bool has_stride(const Axis& axis, int64_t stride) {
  return axis.table == nullptr && axis.stride == stride;
}

// A tile whose positions lie along one axis, which starts at `offset`.
struct Line {
  int64_t offset;
  Axis axis;
};

HWY_INLINE bool is_line(const Axis& rows, const Axis& columns, Line& line) {
  if (rows.count == 1) {
    line = {position(rows, 0), columns};
  } else if (columns.count == 1) {
    line = {position(columns, 0), rows};
  } else if (columns.table == nullptr && has_stride(rows, columns.count * columns.stride)) {
    line = {0, {rows.count * columns.count, columns.stride, nullptr}};
  } else {
    return false;
  }
  return true;
}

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

// Merges `count` packs, `stride` apart, in four chains.
template <class W, class P>
HWY_INLINE P fold_block(const typename P::Type* from, int64_t count, int64_t stride) {
  P total = P::load(from);
  int64_t i = 1;
  if (count >= 8) {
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

// Merges `count` packs into `held`. Where the order is free, blocks keep the chains of additions,
// and so the rounding errors, short.
template <class W, class P>
HWY_INLINE P fold(P held, const typename P::Type* from, int64_t count, int64_t stride) {
  constexpr int64_t kBlock = W::kOrdered ? 1 : 64;
  for (int64_t i = 0; i < count; i += kBlock) {
    held = W::merge(held, fold_block<W, P>(from + i * stride, std::min(kBlock, count - i), stride));
  }
  return held;
}

// Merges a contiguous row into one element.
template <class W, class T>
HWY_INLINE void reduce_row(T* to, const T* from, int64_t n) {
  using P = Pack<T, kFull<T>>;
  using One = Pack<T, 1>;
  One total = One::load(to);
  int64_t i = 0;
  if (!W::kOrdered && n >= P::kCount) {
    const int64_t vectors = n / P::kCount;
    const P lanes = fold<W>(P::load(from), from + P::kCount, vectors - 1, P::kCount);
    total = W::merge(total, merge_lanes<W>(lanes));
    i = vectors * P::kCount;
  }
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
    fold<W>(P::load(to + i), tile + i, rows, width).store(to + i);
  }
};

// The lanes on a side of the squares that are transposed in registers.
template <class T>
constexpr int kSquare = sizeof(T) == 1 ? 1 : kShort<T>;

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
        // Unqualified, because the scalar target does not declare these.
        zipped[2 * i] = InterleaveLower(typename P::D(), lines[i].raw, lines[i + kSide / 2].raw);
        zipped[2 * i + 1] =
            InterleaveUpper(typename P::D(), lines[i].raw, lines[i + kSide / 2].raw);
      }
#pragma GCC unroll 4
      for (int i = 0; i < kSide; ++i) lines[i] = zipped[i];
    }
  }
#pragma GCC unroll 4
  for (int i = 0; i < kSide; ++i) W::into(to[i], lines[i]);
}

// The two directions. `Base` and `Tile` are the pointer types of the two sides.
template <class T>
struct Loading {
  using Type = T;
  using Base = const T*;
  using Tile = T*;

  static HWY_INLINE void element(Base base, Tile tile) { *tile = *base; }
  static HWY_INLINE void square(const Base* base, const Tile* tile) {
    transpose_square<Copy>(tile, base);
  }
  static HWY_INLINE void contiguous(Base base, Tile tile, int64_t n) {
    run_row<T>(n, MergeStep<Copy, T>{tile, base});
  }
  static HWY_INLINE void repeated(Base base, Tile tile, int64_t n) {
    run_row<T>(n, FillStep<T>{tile, *base});
  }
};

template <class W, class T>
struct Storing {
  using Type = T;
  using Base = T*;
  using Tile = const T*;

  static HWY_INLINE void element(Base base, Tile tile) { W::element(base, tile); }
  static HWY_INLINE void square(const Base* base, const Tile* tile) {
    transpose_square<W>(base, tile);
  }
  static HWY_INLINE void contiguous(Base base, Tile tile, int64_t n) {
    run_row<T>(n, MergeStep<W, T>{base, tile});
  }
  static HWY_INLINE void repeated(Base base, Tile tile, int64_t n) { reduce_row<W>(base, tile, n); }
};

template <class Move>
struct Mover {
  using Base = typename Move::Base;
  using Tile = typename Move::Tile;
  static constexpr int kSide = kSquare<typename Move::Type>;

  // The axes are copies, which no store can be suspected of changing.
  static HWY_NOINLINE void by_rows(Base base, Tile tile, const Axis& row_axis,
                                   const Axis& column_axis) {
    const Axis rows = row_axis;
    const Axis columns = column_axis;
    const int64_t n = columns.count;
    for (int64_t r = 0; r < rows.count; ++r, tile += n) {
      const Base row = base + position(rows, r);
      if (columns.table != nullptr) {
#pragma GCC unroll 4
        for (int64_t c = 0; c < n; ++c) Move::element(row + columns.table[c], tile + c);
      } else if (columns.stride == 1) {
        Move::contiguous(row, tile, n);
      } else if (columns.stride == 0) {
        Move::repeated(row, tile, n);
      } else {
#pragma GCC unroll 4
        for (int64_t c = 0; c < n; ++c) Move::element(row + c * columns.stride, tile + c);
      }
    }
  }

  template <int kWidth>
  static HWY_NOINLINE void narrow(Base base, Tile tile, const Axis& row_axis, const Axis& columns) {
    const Axis rows = row_axis;
    int64_t offsets[kWidth];
#pragma GCC unroll 3
    for (int c = 0; c < kWidth; ++c) offsets[c] = position(columns, c);
    for (int64_t r = 0; r < rows.count; ++r, tile += kWidth) {
      const Base row = base + position(rows, r);
#pragma GCC unroll 3
      for (int c = 0; c < kWidth; ++c) Move::element(row + offsets[c], tile + c);
    }
  }

  // The rows have stride 1, and the order does not matter.
  static HWY_NOINLINE void transposed(Base base, Tile tile, int64_t height, const Axis& axis) {
    const Axis columns = axis;
    const int64_t width = columns.count;
    const int64_t squared = height / kSide * kSide;
    int64_t c = 0;
    for (; c + kSide <= width; c += kSide) {
      Base lines[kSide];
#pragma GCC unroll 4
      for (int j = 0; j < kSide; ++j) lines[j] = base + position(columns, c + j);
      for (int64_t r = 0; r < squared; r += kSide) {
        Base bases[kSide];
        Tile tiles[kSide];
#pragma GCC unroll 4
        for (int j = 0; j < kSide; ++j) {
          bases[j] = lines[j] + r;
          tiles[j] = tile + (r + j) * width + c;
        }
        Move::square(bases, tiles);
      }
      for (int64_t r = squared; r < height; ++r) {
#pragma GCC unroll 4
        for (int j = 0; j < kSide; ++j) Move::element(lines[j] + r, tile + r * width + c + j);
      }
    }
    for (; c < width; ++c) {
      const Base line = base + position(columns, c);
      for (int64_t r = 0; r < height; ++r) Move::element(line + r, tile + r * width + c);
    }
  }

  static HWY_INLINE void move(Base base, Tile tile, const Axis& rows, const Axis& columns,
                              bool any_order) {
    static constexpr Axis kOneRow = {1, 0, nullptr};
    if (Line line; is_line(rows, columns, line)) {
      return by_rows(base + line.offset, tile, kOneRow, line.axis);
    }
    if (columns.count == 2) return narrow<2>(base, tile, rows, columns);
    if (columns.count == 3) return narrow<3>(base, tile, rows, columns);
    const bool scattered = !has_stride(columns, 0) && !has_stride(columns, 1);
    if (kSide != 1 && scattered && any_order && has_stride(rows, 1) && rows.count >= kSide) {
      return transposed(base, tile, rows.count, columns);
    }
    by_rows(base, tile, rows, columns);
  }
};

template <class T>
void load(void* tile, const void* base, const Axis& rows, const Axis& columns) {
  if (rows.count == 0 || columns.count == 0) return;
  Mover<Loading<T>>::move(static_cast<const T*>(base), static_cast<T*>(tile), rows, columns, true);
}

template <class W, class T>
HWY_NOINLINE void fold_rows(T* base, const T* tile, int64_t rows, const Axis& columns) {
  const int64_t width = columns.count;
  if (has_stride(columns, 1)) {
    return for_each_pack<T>(0, width, FoldStep<W, T>{base, tile, rows, width});
  }
  for (int64_t c = 0; c < width; ++c) {
    const FoldStep<W, T> step{base + position(columns, c), tile + c, rows, width};
    step.template at<Pack<T, 1>>(0);
  }
}

template <Write kWrite, class T>
void store(void* to, const void* from, const Axis& rows, const Axis& columns) {
  using W = Merge<kWrite>;
  if (rows.count == 0 || columns.count == 0) return;
  auto* base = static_cast<T*>(to);
  const auto* tile = static_cast<const T*>(from);
  if constexpr (!W::kOrdered) {
    if (has_stride(rows, 0) && rows.count > 2 && columns.count > 1 && !has_stride(columns, 0)) {
      return fold_rows<W>(base, tile, rows.count, columns);
    }
  }
  const bool apart = columns.table == nullptr && std::abs(columns.stride) >= rows.count;
  Mover<Storing<W, T>>::move(base, tile, rows, columns, !W::kOrdered || apart);
}

// Order cannot be seen in a sum of integers, and bool has only `or` and `and`.
template <class T>
constexpr Write equivalent(Write write) {
  if (std::is_floating_point_v<T>) return write;
  if (std::is_same_v<T, bool> && write == Write::Min) return Write::Product;
  if (std::is_same_v<T, bool> && write == Write::Max) return Write::Sum;
  return write == Write::Add ? Write::Sum : write;
}

template <class T, int... kWrite>
void install_dtype(std::integer_sequence<int, kWrite...> /*writes*/) {
  constexpr int kDType = static_cast<int>(dtype_of<T>);
  active.load[kDType] = load<T>;
  ((active.store[kWrite][kDType] = store<equivalent<T>(static_cast<Write>(kWrite)), T>), ...);
}

template <class... T>
void install_dtypes() {
  (install_dtype<T>(std::make_integer_sequence<int, kWriteCount>()), ...);
}

void install() { install_dtypes<bool, int32_t, int64_t, float, double>(); }

}  // namespace
}  // namespace finegrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace finegrad::kernels {
HWY_EXPORT(install);
void install_tiles() { HWY_DYNAMIC_DISPATCH(install)(); }
}  // namespace finegrad::kernels
#endif
