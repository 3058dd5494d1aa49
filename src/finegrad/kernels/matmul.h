// Matrix products, from a dot of three numbers to large ones on all threads.
#pragma once

#include <cstdint>

#include "finegrad/tensor/dtype.h"

namespace finegrad::kernels {

// Strides are in elements, and may be zero or negative.
struct Matrix {
  void* data;
  int64_t row_stride;
  int64_t column_stride;
};

struct ProductShape {
  int64_t m;
  int64_t n;
  int64_t k;
};

// out[m, n] = a[m, k] b[k, n], or += if `add`. Any dtype but bool. `out` overlaps nothing. NaN and
// infinity spread as in the plain triple loop, also past zeros.
void matmul(DType dtype, const ProductShape& shape, const Matrix& out, const Matrix& a,
            const Matrix& b, bool add);

}  // namespace finegrad::kernels
