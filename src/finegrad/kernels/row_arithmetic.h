// Arithmetic on the rows of a tile where they lie. Slices, broadcasts and sums of small matrices
// are most of a recurrence's work, and would otherwise pass through scratch on the way in and out.
#pragma once

#include <cstdint>

#include "finegrad/kernels/op.h"

namespace finegrad::kernels {

// Row r starts `offsets[r]` elements from `base`. It is contiguous, or one element repeated.
struct Rows {
  void* base;
  const int64_t* offsets;
};

struct RowOperands {
  Rows out, x, y, z;
};

// What becomes of `x op y`. Every operation rounds by itself.
enum class Ending : uint8_t {
  Store,         // out = x op y
  Add,           // out = z + x op y; `z` may be `out`
  RowTotals,     // the one element of each row of `out` gains that row's sum
  ColumnTotals,  // the one row of `out` gains the sum of all rows
};

// Each column is taken row by row, so rows of `out` that are the same are written in order, and
// those that partly overlap are not.
using RowKernel = void (*)(const RowOperands& operands, int64_t rows, int64_t columns);

// Bit 0 of `repeated` says that the rows of x are single elements, and bit 1 that those of y are.
// There are kernels for floating-point Copy, Add, Sub, Mul and Div with at most one such operand,
// which for Add and Mul is y; totals only of Copy and Mul. Null otherwise.
RowKernel row_kernel(Op op, DType dtype, unsigned repeated, Ending ending);

// Makes `row_kernel` answer for the target that Highway has chosen.
void install_row_arithmetic();

}  // namespace finegrad::kernels
