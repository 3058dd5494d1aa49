// What every SIMD source includes before Highway: the choice of targets, and the functions by which
// those sources hand over their kernels.
#pragma once

#include <cstdint>

#include "finegrad/kernels/matmul.h"
#include "finegrad/kernels/rows.h"

// Each target costs compile time, so there are only AVX-512, AVX2 and the compiler's baseline (NEON
// on Arm). Vectors of unknown size cannot be members of a class, which rules out SVE and RVV.
#define HWY_DISABLED_TARGETS                                                          \
  (~(HWY_AVX3 | HWY_AVX2 | HWY_BASELINE_TARGETS) | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | \
   HWY_SVE2_128 | HWY_RVV)

namespace finegrad::kernels {

// A product on one thread, as `matmul` describes it. The rows of `out` are contiguous, and k
// is not zero.
using ProductKernel = void (*)(const ProductShape& shape, const Matrix& out, const Matrix& a,
                               const Matrix& b, bool add);

// For floating-point dtypes.
struct ProductKernels {
  ProductKernel by_rows[kDTypeCount];  // the rows of `b` are contiguous
  ProductKernel by_dots[kDTypeCount];  // the rows of `a` and the columns of `b` are
  int64_t vector_bytes;
  int64_t strip_bytes;  // how much of a row of `b` by_rows handles at once
};
extern ProductKernels active_products;

// Each fills its part of `active` or `active_products` for the target that Highway has chosen.
void install_maps();
void install_derivatives();
void install_tiles();
void install_products();

}  // namespace finegrad::kernels
