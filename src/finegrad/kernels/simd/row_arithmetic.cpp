// The kernels for arithmetic on rows. They go down one band of columns after another, which leaves
// no loop inside a short row.
#include "finegrad/kernels/row_arithmetic.h"

#include "finegrad/kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "finegrad/kernels/simd/row_arithmetic.cpp"
#include <hwy/foreach_target.h>

#include "finegrad/kernels/simd/merge-inl.h"
#include "finegrad/kernels/simd/values-inl.h"

HWY_BEFORE_NAMESPACE();
namespace finegrad::kernels::HWY_NAMESPACE {
namespace {

constexpr int kWideBand = 4;  // vectors

template <class T>
HWY_INLINE T* row(const Rows& of, int64_t r) {
  return static_cast<T*>(of.base) + of.offsets[r];
}

// One row of `x op y`, from some column on.
template <class T, Op kOp, unsigned kRepeated>
class Terms {
 public:
  using Type = T;

  HWY_INLINE Terms(const RowOperands& operands, int64_t r, int64_t column)
      : x_(row<T>(operands.x, r) + ((kRepeated & 1) != 0 ? 0 : column)),
        y_(kOp == Op::Copy ? x_ : row<T>(operands.y, r) + ((kRepeated & 2) != 0 ? 0 : column)) {}

  template <class P>
  HWY_INLINE P at(int64_t i) const {
    const P x = (kRepeated & 1) != 0 ? P(*x_) : P::load(x_ + i);
    if constexpr (kOp == Op::Copy) {
      return x;
    } else {
      return Value<kOp>::of(x, (kRepeated & 2) != 0 ? P(*y_) : P::load(y_ + i));
    }
  }

 private:
  const T* x_;
  const T* y_;
};

template <class Row, Ending kEnding>
struct Band {
  using T = typename Row::Type;
  RowOperands operands;  // a copy, which the stores cannot change
  int64_t rows;

  template <class P, int kPacks = 1>
  HWY_INLINE void at(int64_t column) const {
    P values[kPacks];
#pragma GCC unroll 4
    for (P& value : values) value = 0;
#pragma GCC unroll 1
    for (int64_t r = 0; r < rows; ++r) {
      const Row terms(operands, r, column);
#pragma GCC unroll 4
      for (int64_t i = 0; i < kPacks; ++i) {
        const P term = terms.template at<P>(i * P::kCount);
        values[i] = kEnding == Ending::ColumnTotals ? values[i] + term : term;
      }
      if constexpr (kEnding != Ending::ColumnTotals) write<kPacks>(values, r, column);
    }
    if constexpr (kEnding == Ending::ColumnTotals) write<kPacks>(values, 0, column);
  }

  template <int kPacks, class P>
  HWY_INLINE void write(P* values, int64_t r, int64_t column) const {
    T* out = row<T>(operands.out, r) + column;
    if constexpr (kEnding != Ending::Store) {
      const T* held = kEnding == Ending::Add ? row<T>(operands.z, r) + column : out;
#pragma GCC unroll 4
      for (int64_t i = 0; i < kPacks; ++i) values[i] = P::load(held + i * P::kCount) + values[i];
    }
#pragma GCC unroll 4
    for (int64_t i = 0; i < kPacks; ++i) values[i].store(out + i * P::kCount);
  }
};

// Covers what is left with packs of kLanes, then of half as many, and so on.
template <int kLanes, class Step>
HWY_INLINE void narrow_bands(const Step& band, int64_t column, int64_t columns) {
#pragma GCC unroll 1
  for (; column + kLanes <= columns; column += kLanes)
    band.template at<Pack<typename Step::T, kLanes>>(column);
  if constexpr (kLanes != 1) narrow_bands<kLanes / 2>(band, column, columns);
}

template <class Row, Ending kEnding>
void by_bands(const RowOperands& operands, int64_t rows, int64_t columns) {
  using T = typename Row::Type;
  constexpr int64_t kWidth = int64_t{kWideBand} * kFull<T>;
  const Band<Row, kEnding> band{operands, rows};
  int64_t column = 0;
  for (; column + kWidth <= columns; column += kWidth) {
    band.template at<Pack<T, kFull<T>>, kWideBand>(column);
  }
  if (column + kWidth / 2 <= columns) {
    band.template at<Pack<T, kFull<T>>, kWideBand / 2>(column);
    column += kWidth / 2;
  }
  if (column < columns) narrow_bands<kFull<T>>(band, column, columns);
}

template <class Row>
void row_totals(const RowOperands& given, int64_t rows, int64_t columns) {
  using T = typename Row::Type;
  using P = Pack<T, kMedium<T>>;
  using One = Pack<T, 1>;
  constexpr int64_t kLanes = P::kCount;
  const RowOperands operands = given;
  for (int64_t r = 0; r < rows; ++r) {
    const Row terms(operands, r, 0);
    One total(0);
    int64_t i = 0;
    if (columns >= kLanes) {
      P a(0), b(0), c(0), d(0);
      for (; i + 4 * kLanes <= columns; i += 4 * kLanes) {
        a = a + terms.template at<P>(i);
        b = b + terms.template at<P>(i + kLanes);
        c = c + terms.template at<P>(i + 2 * kLanes);
        d = d + terms.template at<P>(i + 3 * kLanes);
      }
      for (; i + kLanes <= columns; i += kLanes) a = a + terms.template at<P>(i);
      total = merge_lanes<Merge<Write::Sum>>((a + b) + (c + d));
    }
    for (; i < columns; ++i) total = total + terms.template at<One>(i);
    Merge<Write::Sum>::into(row<T>(operands.out, r), total);
  }
}

template <class T, Op kOp, unsigned kRepeated>
RowKernel with_ending(Ending ending) {
  using Row = Terms<T, kOp, kRepeated>;
  if (ending == Ending::Store) return by_bands<Row, Ending::Store>;
  if (ending == Ending::Add) return by_bands<Row, Ending::Add>;
  if constexpr (kOp == Op::Copy || kOp == Op::Mul) {
    return ending == Ending::RowTotals ? row_totals<Row> : by_bands<Row, Ending::ColumnTotals>;
  } else {
    return nullptr;
  }
}

template <class T, Op kOp>
RowKernel with_operands(unsigned repeated, Ending ending) {
  if constexpr (kOp != Op::Add && kOp != Op::Mul) {
    if (repeated == 1) return with_ending<T, kOp, 1>(ending);
  }
  if constexpr (kOp != Op::Copy) {
    if (repeated == 2) return with_ending<T, kOp, 2>(ending);
  }
  return repeated == 0 ? with_ending<T, kOp, 0>(ending) : nullptr;
}

template <class T>
RowKernel with_op(Op op, unsigned repeated, Ending ending) {
  if (op == Op::Copy) return with_operands<T, Op::Copy>(repeated, ending);
  if (op == Op::Add) return with_operands<T, Op::Add>(repeated, ending);
  if (op == Op::Sub) return with_operands<T, Op::Sub>(repeated, ending);
  if (op == Op::Mul) return with_operands<T, Op::Mul>(repeated, ending);
  return op == Op::Div ? with_operands<T, Op::Div>(repeated, ending) : nullptr;
}

RowKernel find(Op op, DType dtype, unsigned repeated, Ending ending) {
  if (dtype == DType::Float32) return with_op<float>(op, repeated, ending);
  return dtype == DType::Float64 ? with_op<double>(op, repeated, ending) : nullptr;
}

auto finder() { return &find; }

}  // namespace
}  // namespace finegrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace finegrad::kernels {
namespace {

constinit decltype(&row_kernel) active_finder = nullptr;

}  // namespace

HWY_EXPORT(finder);
void install_row_arithmetic() { active_finder = HWY_DYNAMIC_DISPATCH(finder)(); }

RowKernel row_kernel(Op op, DType dtype, unsigned repeated, Ending ending) {
  return active_finder(op, dtype, repeated, ending);
}

}  // namespace finegrad::kernels
#endif
