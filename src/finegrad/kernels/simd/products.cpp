// Matrix products that keep a block of the result in registers and pack nothing.
#include "finegrad/kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "finegrad/kernels/simd/products.cpp"
#include <hwy/foreach_target.h>

#include "finegrad/kernels/simd/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace finegrad::kernels::HWY_NAMESPACE {
namespace {

// A block has four rows and fills half of the registers.
constexpr int kBlockRows = 4;
constexpr int kBlockVectors = HWY_ARCH_X86 && HWY_MAX_BYTES < 64 ? 2 : 4;

template <class T>
struct Product {
  int64_t n;
  int64_t k;
  T* out;
  int64_t out_row;
  const T* a;
  int64_t a_row;
  int64_t a_column;
  const T* b;
  int64_t b_stride;  // between its contiguous lines
  bool add;

  HWY_INLINE Product(const ProductShape& shape, const Matrix& result, const Matrix& left,
                     const Matrix& right, int64_t right_stride, bool accumulate)
      : n(shape.n),
        k(shape.k),
        out(static_cast<T*>(result.data)),
        out_row(result.row_stride),
        a(static_cast<const T*>(left.data)),
        a_row(left.row_stride),
        a_column(left.column_stride),
        b(static_cast<const T*>(right.data)),
        b_stride(right_stride),
        add(accumulate) {}

  template <class P>
  HWY_INLINE void write(int64_t row, int64_t column, P value, bool again = false) const {
    T* to = out + row * out_row + column;
    (add || again ? P::load(to) + value : value).store(to);
  }
};

// Adds up multiples of the rows of b, for a block of kRows by kPacks packs.
template <int kRows, int kPacks, class P, class T>
HWY_INLINE void row_block(const Product<T>& p, int64_t row, int64_t column) {
  P sums[kRows * kPacks];
#pragma GCC unroll 16
  for (P& sum : sums) sum = 0;
  const T* a = p.a + row * p.a_row;
  const T* b = p.b + column;
  for (int64_t i = 0; i < p.k; ++i, a += p.a_column, b += p.b_stride) {
    P line[kPacks];
#pragma GCC unroll 8
    for (int64_t j = 0; j < kPacks; ++j) line[j] = P::load(b + j * P::kCount);
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      const P factor = a[r * p.a_row];
#pragma GCC unroll 8
      for (int j = 0; j < kPacks; ++j) {
        sums[r * kPacks + j] = mul_add(factor, line[j], sums[r * kPacks + j]);
      }
    }
  }
#pragma GCC unroll 16
  for (int64_t i = 0; i < int64_t{kRows} * kPacks; ++i) {
    p.write(row + i / kPacks, column + i % kPacks * P::kCount, sums[i]);
  }
}

template <int kRows, class T>
struct RowStep {
  const Product<T>& p;
  int64_t row;

  template <class P>
  HWY_INLINE void at(int64_t column) const {
    row_block<kRows, 1, P>(p, row, column);
  }
};

// Computes kRows rows, in blocks of kPacks vectors and then in ever narrower ones.
template <int kRows, int kPacks, class T>
HWY_INLINE void row_band(const Product<T>& p, int64_t row, int64_t column = 0) {
  if constexpr (kPacks == 1) {
    for_each_pack<T>(column, p.n, RowStep<kRows, T>{p, row});
  } else {
    constexpr int kWidth = kPacks * kFull<T>;
    for (; column + kWidth <= p.n; column += kWidth) {
      row_block<kRows, kPacks, Pack<T, kFull<T>>>(p, row, column);
    }
    if (column < p.n) row_band<kRows, kPacks / 2>(p, row, column);
  }
}

template <class T>
void by_rows(const ProductShape& shape, const Matrix& out, const Matrix& a, const Matrix& b,
             bool add) {
  const Product<T> p(shape, out, a, b, b.row_stride, add);
  const int64_t m = shape.m;
  int64_t row = 0;
  for (; row + kBlockRows <= m; row += kBlockRows) row_band<kBlockRows, kBlockVectors>(p, row);
  if (row + 2 <= m) {
    row_band<2, 4>(p, row);
    row += 2;
  }
  if (row < m) row_band<1, 8>(p, row);
}

struct Addition {
  template <class P>
  static HWY_INLINE P merge(P x, P y) {
    return x + y;
  }
};

// Adds to each of kRows by kColumns sums the products of one pack of a row and a column.
template <int kRows, int kColumns, class P, class T>
HWY_INLINE void dot_step(const Product<T>& p, const T* a, const T* b, P* sums) {
#pragma GCC unroll 4
  for (int c = 0; c < kColumns; ++c) {
    const P column = P::load(b + c * p.b_stride);
#pragma GCC unroll 2
    for (int r = 0; r < kRows; ++r) {
      P& sum = sums[r * kColumns + c];
      sum = mul_add(P::load(a + r * p.a_row), column, sum);
    }
  }
}

// Lane i of the result is the sum of the lanes of sums[i].
template <int kCount, class T, int N>
HWY_INLINE Pack<T, kCount> totals(const Pack<T, N>* sums) {
  Pack<T, kCount> parts[kCount];
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) parts[i] = merge_lanes<Addition, kCount>(sums[i]);
  if constexpr (kCount != 1) {
#pragma GCC unroll 2
    for (int half = kCount / 2; half > 0; half /= 2) {
#pragma GCC unroll 2
      for (int i = 0; i < half; ++i) {
        parts[i] = zip<false>(parts[i], parts[i + half]) + zip<true>(parts[i], parts[i + half]);
      }
    }
  }
  return parts[0];
}

// Computes kRows by kColumns dots over the terms [begin, end), which fill whole packs. A small
// block sums in several chains, to hide their latency.
template <int kRows, int kColumns, class P, class T>
HWY_INLINE void dot_terms(const Product<T>& p, int64_t row, int64_t column, int64_t begin,
                          int64_t end) {
  constexpr int kDots = kRows * kColumns;
  constexpr int kChains = kDots < 4 ? 4 : 1;
  constexpr int kGroup = HWY_MIN(kColumns, HWY_MIN(P::kCount, kShort<T>));
  const T* a = p.a + row * p.a_row;
  const T* b = p.b + column * p.b_stride;
  P sums[kChains * kDots];
#pragma GCC unroll 8
  for (P& sum : sums) sum = 0;
  int64_t i = begin;
  while (i + kChains * P::kCount <= end) {
#pragma GCC unroll 4
    for (int64_t chain = 0; chain < kChains; ++chain, i += P::kCount) {
      dot_step<kRows, kColumns>(p, a + i, b + i, sums + chain * kDots);
    }
  }
  if constexpr (kChains != 1) {
    for (; i < end; i += P::kCount) dot_step<kRows, kColumns>(p, a + i, b + i, sums);
#pragma GCC unroll 8
    for (int d = kDots; d < kChains * kDots; ++d) sums[d % kDots] = sums[d % kDots] + sums[d];
  }
#pragma GCC unroll 8
  for (int d = 0; d < kDots; d += kGroup) {
    p.write(row + d / kColumns, column + d % kColumns, totals<kGroup>(sums + d), begin > 0);
  }
}

template <int kRows, int kColumns, class T>
HWY_INLINE void dot_block(const Product<T>& p, int64_t row, int64_t column) {
  const int64_t whole = p.k & -kMedium<T>;
  if (whole > 0) dot_terms<kRows, kColumns, Pack<T, kMedium<T>>>(p, row, column, 0, whole);
  if (whole < p.k) dot_terms<kRows, kColumns, Pack<T, 1>>(p, row, column, whole, p.k);
}

template <int kColumns, class T>
HWY_INLINE void dot_band(const Product<T>& p, int64_t m, int64_t column) {
  int64_t row = 0;
  for (; row + 2 <= m; row += 2) dot_block<2, kColumns>(p, row, column);
  if (row < m) dot_block<1, kColumns>(p, row, column);
}

template <class T>
void by_dots(const ProductShape& shape, const Matrix& out, const Matrix& a, const Matrix& b,
             bool add) {
  const Product<T> p(shape, out, a, b, b.column_stride, add);
  const int64_t m = shape.m;
  int64_t column = 0;
  for (; column + 4 <= p.n; column += 4) dot_band<4>(p, m, column);
  for (; column < p.n; ++column) dot_band<1>(p, m, column);
}

template <class T>
void install_dtype() {
  active_products.by_rows[static_cast<int>(dtype_of<T>)] = by_rows<T>;
  active_products.by_dots[static_cast<int>(dtype_of<T>)] = by_dots<T>;
}

void install() {
  install_dtype<float>();
  install_dtype<double>();
  active_products.vector_bytes = int64_t{kFull<double>} * size_of(DType::Float64);
  active_products.strip_bytes = kBlockVectors * active_products.vector_bytes;
}

}  // namespace
}  // namespace finegrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace finegrad::kernels {
HWY_EXPORT(install);
void install_products() { HWY_DYNAMIC_DISPATCH(install)(); }
}  // namespace finegrad::kernels
#endif
