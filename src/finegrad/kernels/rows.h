// SIMD loops over contiguous rows and small tiles, for the best instruction set of this CPU. They
// never start threads. An element's result has the same bits whatever its position and the count.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "finegrad/kernels/op.h"

namespace finegrad::kernels {

// out[i] = op(x[i], y[i], z[i]) for i < n. Bit k of `uniform` says that operand k is one element
// repeated. Unused operands are null. `out` may be one of the operands, but may not overlap it
// otherwise.
using MapKernel = void (*)(void* out, const void* x, const void* y, const void* z, int64_t n,
                           unsigned uniform);

// What a derivative reads; those that it does not read may be null. Bits 0 and 1 of `uniform` are
// for x and y.
struct DerivativeArgs {
  const void* g;
  const void* x;
  const void* y;
  const void* r;
  unsigned uniform;
};

// out[i] = derivative, or out[i] += derivative if `add`. `out` may be `g`.
using DerivativeKernel = void (*)(void* out, const DerivativeArgs& args, int64_t n, bool add);

// Positions along one side of a tile, in elements: table[i] if there is a table, else i * stride.
// A stride may be zero or negative.
struct Axis {
  int64_t count;
  int64_t stride;
  const int64_t* table;

  int64_t operator[](int64_t i) const { return table != nullptr ? table[i] : i * stride; }
};

// tile[r * columns.count + c] = base[rows(r) + columns(c)]
using LoadKernel = void (*)(void* tile, const void* base, const Axis& rows, const Axis& columns);

// The reverse, combining by a `Write`. Positions may repeat: Store and Add then act as if they went
// row by row and column by column; the others may regroup.
using StoreKernel = void (*)(void* base, const void* tile, const Axis& rows, const Axis& columns);

// Entries are null outside an op's domain. The last index is the operands' dtype (for Where, that
// of x and y).
struct Kernels {
  MapKernel map[kOpCount][kDTypeCount];
  MapKernel convert[kDTypeCount][kDTypeCount];            // [to][from]
  DerivativeKernel derivative[kOpCount][2][kDTypeCount];  // [op][operand]; the table's rows only
  LoadKernel load[kDTypeCount];
  StoreKernel store[kWriteCount][kDTypeCount];
};

// Filled before `main`, and before any static initialiser of default priority.
extern Kernels active;

inline MapKernel map_kernel(Op op, DType to, DType from) {
  return op == Op::Copy ? active.convert[static_cast<int>(to)][static_cast<int>(from)]
                        : active.map[static_cast<int>(op)][static_cast<int>(from)];
}

// The SIMD targets that were compiled and that this CPU runs, best first.
std::vector<std::string> simd_targets();

// Switches every kernel to one of them, for tests. No op may be running.
void use_simd_target(const std::string& name);

}  // namespace finegrad::kernels
