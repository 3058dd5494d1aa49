// The kernels that move a tile from and to strided or indexed memory. Both directions try the same
// shapes in turn: one line, short rows, a transpose, and then row by row.
#include <cstdlib>
#include <utility>

#include "finegrad/kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "finegrad/kernels/simd/tiles.cpp"
#include <hwy/foreach_target.h>

#include "finegrad/kernels/simd/merge-inl.h"

HWY_BEFORE_NAMESPACE();
namespace finegrad::kernels::HWY_NAMESPACE {
namespace {

HWY_INLINE bool has_stride(const Axis& axis, int64_t stride) {
  return axis.table == nullptr && axis.stride == stride;
}

// Whether the runs of `length` elements that start along `axis` are sure not to overlap.
HWY_INLINE bool keeps_apart(const Axis& axis, int64_t length) {
  return axis.table == nullptr && std::abs(axis.stride) >= length;
}

// The two directions. `Base` and `Tile` are the pointer types of the two sides.
template <class T>
struct Loading {
  using Type = T;
  using Base = const T*;
  using Tile = T*;
  static constexpr bool kOrdered = false;

  static HWY_INLINE void element(Base base, Tile tile) { *tile = *base; }
  static HWY_INLINE void square(const Base* base, const Tile* tile) {
    transpose_square<Copy>(tile, base);
  }
  static HWY_INLINE auto contiguous(Base base, Tile tile) { return MergeStep<Copy, T>{tile, base}; }
  static HWY_INLINE void repeated(Base base, Tile tile, int64_t n) {
    run_row<T>(n, FillStep<T>{tile, *base});
  }
};

template <class W, class T>
struct Storing {
  using Type = T;
  using Base = T*;
  using Tile = const T*;
  static constexpr bool kOrdered = W::kOrdered;

  static HWY_INLINE void element(Base base, Tile tile) { W::element(base, tile); }
  static HWY_INLINE void square(const Base* base, const Tile* tile) {
    transpose_square<W>(base, tile);
  }
  static HWY_INLINE auto contiguous(Base base, Tile tile) { return MergeStep<W, T>{base, tile}; }
  static HWY_INLINE void repeated(Base base, Tile tile, int64_t n) { reduce_row<W>(base, tile, n); }
};

// Moves a tile in one direction. Every choice is made outside the loops, because on rows this short
// a branch costs as much as the work.
template <class Move>
class Mover {
  using T = typename Move::Type;
  using Base = typename Move::Base;
  using Tile = typename Move::Tile;
  static constexpr int kSide = kSquare<T>;
  static constexpr int64_t kFarStride = 128;

 public:
  static HWY_INLINE void move(Base base, Tile tile, const Axis& rows, const Axis& columns) {
    if (rows.count == 1) return line(base + rows[0], tile, columns.count, columns);
    if (columns.count == 1) return line(base + columns[0], tile, rows.count, rows);
    plane(base, tile, rows, columns);
  }

 private:
  static HWY_INLINE void contiguous(Base base, Tile tile, int64_t n) {
    run_row<T>(n, Move::contiguous(base, tile));
  }

  // A column of a wide matrix is usually followed by its neighbours, which no hardware foresees. So
  // each column fetches the next cache line for its share of the rows.
  static HWY_NOINLINE void column(Base base, Tile tile, int64_t n, int64_t stride) {
    constexpr int64_t kPerLine = 64 / sizeof(T);
    const auto share =
        static_cast<int64_t>(reinterpret_cast<uintptr_t>(base) / sizeof(T) % kPerLine);
    int64_t i = 0;
    for (; i + kPerLine <= n; i += kPerLine) {
      __builtin_prefetch(base + (i + share) * stride + kPerLine, 0, 2);
#pragma GCC unroll 8
      for (int64_t j = i; j < i + kPerLine; ++j) Move::element(base + j * stride, tile + j);
    }
    for (; i < n; ++i) Move::element(base + i * stride, tile + i);
  }

  static HWY_NOINLINE void line(Base base, Tile tile, int64_t n, const Axis& axis) {
    const int64_t* table = axis.table;
    const int64_t stride = axis.stride;
    if (table != nullptr) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < n; ++i) Move::element(base + table[i], tile + i);
    } else if (stride == 1) {
      contiguous(base, tile, n);
    } else if (stride == 0) {
      if (n > 0) Move::repeated(base, tile, n);
    } else if (stride >= kFarStride && n >= kFarStride) {
      column(base, tile, n, stride);
    } else {
#pragma GCC unroll 4
      for (int64_t i = 0; i < n; ++i) Move::element(base + i * stride, tile + i);
    }
  }

  static HWY_NOINLINE void plane(Base base, Tile tile, const Axis& rows, const Axis& columns) {
    const int64_t width = columns.count;
    if (width == 0) return;
    if (columns.table == nullptr && has_stride(rows, width * columns.stride)) {
      return line(base, tile, rows.count * width, columns);
    }
    if (has_stride(columns, 0)) return repeated_rows(base, tile, rows, width);
    if (width == 2) return narrow<2>(base, tile, rows, columns);
    if (width == 3) return narrow<3>(base, tile, rows, columns);
    if (has_stride(columns, 1)) {
      // NOLINTNEXTLINE(misc-redundant-expression): the widths differ on some targets
      const bool one_pack = width == kShort<T> || width == kFull<T>;
      if (width >= 4 * kFull<T> || (Move::kOrdered && !one_pack && !keeps_apart(rows, width))) {
        return by_rows<contiguous>(base, tile, rows, width);
      }
      return for_each_pack<T>(0, width, Band{base, tile, rows, rows.count, width});
    }
    if (kSide != 1 && has_stride(rows, 1) && rows.count >= kSide &&
        (!Move::kOrdered || keeps_apart(columns, rows.count))) {
      return transposed(base, tile, rows.count, columns);
    }
    const Axis row = rows;
    for (int64_t r = 0; r < rows.count; ++r) line(base + row[r], tile + r * width, width, columns);
  }

  static HWY_INLINE void repeated_rows(Base base, Tile tile, const Axis& rows, int64_t width) {
    if constexpr (std::is_floating_point_v<T> && kFull<T> != 1) {
      if (width == 2) return by_rows<Move::repeated, 2>(base, tile, rows, width);
      if (width == 3) return by_rows<Move::repeated, 3>(base, tile, rows, width);
      if (width == 4) return by_rows<Move::repeated, 4>(base, tile, rows, width);
      if (width == 8) return by_rows<Move::repeated, 8>(base, tile, rows, width);
    }
    by_rows<Move::repeated>(base, tile, rows, width);
  }

  // Moves one pack of every row.
  struct Band {
    Base base;
    Tile tile;
    Axis row;
    int64_t height;
    int64_t width;

    template <class P>
    HWY_INLINE void at(int64_t c) const {
#pragma GCC unroll 2
      for (int64_t r = 0; r < height; ++r) {
        Move::contiguous(base + row[r], tile + r * width).template at<P>(c);
      }
    }
  };

  // A width that is known here leaves no loop inside a row.
  template <void kRow(Base, Tile, int64_t), int kWidth = 0>
  static HWY_NOINLINE void by_rows(Base base, Tile tile, const Axis& rows, int64_t width) {
    const Axis row = rows;
    const int64_t height = rows.count;
    if constexpr (kWidth != 0) width = kWidth;
    for (int64_t r = 0; r < height; ++r) kRow(base + row[r], tile + r * width, width);
  }

  template <int kWidth>
  static HWY_NOINLINE void narrow(Base base, Tile tile, const Axis& rows, const Axis& columns) {
    const Axis row = rows;
    const int64_t height = rows.count;
    int64_t offsets[kWidth];
#pragma GCC unroll 3
    for (int c = 0; c < kWidth; ++c) offsets[c] = columns[c];
    for (int64_t r = 0; r < height; ++r, tile += kWidth) {
      const Base start = base + row[r];
#pragma GCC unroll 3
      for (int c = 0; c < kWidth; ++c) Move::element(start + offsets[c], tile + c);
    }
  }

  // The rows have stride 1, and the order does not matter.
  static HWY_NOINLINE void transposed(Base base, Tile tile, int64_t height, const Axis& columns) {
    const Axis column = columns;
    const int64_t width = columns.count;
    const int64_t squared = height / kSide * kSide;
    int64_t c = 0;
    for (; c + kSide <= width; c += kSide) {
      Base lines[kSide];
#pragma GCC unroll 4
      for (int j = 0; j < kSide; ++j) lines[j] = base + column[c + j];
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
      const Base start = base + column[c];
      for (int64_t r = 0; r < height; ++r) Move::element(start + r, tile + r * width + c);
    }
  }
};

template <class T>
void load(void* tile, const void* base, const Axis& rows, const Axis& columns) {
  Mover<Loading<T>>::move(static_cast<const T*>(base), static_cast<T*>(tile), rows, columns);
}

template <class W, class T>
HWY_NOINLINE void fold_rows(T* base, const T* tile, int64_t rows, const Axis& columns) {
  const int64_t width = columns.count;
  if (has_stride(columns, 1)) {
    return for_each_pack<T>(0, width, FoldStep<W, T>{base, tile, rows, width});
  }
  for (int64_t c = 0; c < width; ++c) {
    const FoldStep<W, T> step{base + columns[c], tile + c, rows, width};
    step.template at<Pack<T, 1>>(0);
  }
}

template <Write kWrite, class T>
void store(void* to, const void* from, const Axis& rows, const Axis& columns) {
  using W = Merge<kWrite>;
  auto* base = static_cast<T*>(to);
  const auto* tile = static_cast<const T*>(from);
  if constexpr (!W::kOrdered) {
    if (rows.count > 2 && has_stride(rows, 0) && columns.count > 1 && !has_stride(columns, 0)) {
      return fold_rows<W>(base, tile, rows.count, columns);
    }
  }
  Mover<Storing<W, T>>::move(base, tile, rows, columns);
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
