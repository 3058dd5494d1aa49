// Whole-array kernels over any strides. They use threads when the work pays for them, and give the
// same bits from run to run. Callers have checked shapes and dtypes; empty arrays are allowed.
#pragma once

#include <span>

#include "finegrad/kernels/op.h"
#include "finegrad/tensor/view.h"

namespace finegrad::kernels {

// out = op(in...). Operands broadcast to `out`, which overlaps neither itself nor, unless it is
// exactly that operand, any of them.
void map(Op op, const Array& out, std::span<const Array> in);

// Combines `in` into `out`; both have one dtype and broadcast to a common shape. Where `out` is the
// one that stretches (or has stride 0) this is a reduction onto what `out` holds, and long sums are
// as accurate as pairwise ones. Otherwise `out` may overlap itself only for Write::Sum.
void combine(Write write, const Array& out, const Array& in);

// out[p] = from[p], moved by offsets[p] elements. `from` has the shape of `out`; the int64
// `offsets` broadcast to it.
void take(const Array& out, const Array& from, const Array& offsets);

// Writes in[p] to out[p], moved by offsets[p] elements, in row-major order of p. `in` and `offsets`
// broadcast to `out`.
void put(Write write, const Array& out, const Array& offsets, const Array& in);

// The int64 position of the first extreme (or first NaN) along the last dimension of `in`, which is
// not empty. `write` is Max or Min; `out` has the other dimensions.
void find_extreme(Write write, const Array& out, const Array& in);

// Running sums or products (Write::Sum, Write::Product) along the last dimension.
void scan(Write write, const Array& out, const Array& in);

}  // namespace finegrad::kernels
