// Large matrix products by oneDNN and Eigen, apart from the rest because their headers are heavy.
#pragma once

#include "finegrad/kernels/matmul.h"

namespace finegrad::kernels {

// Whether a library can read a matrix in place: one stride is 1, and its lines do not overlap.
constexpr bool has_lines(const Matrix& matrix, int64_t rows, int64_t columns) {
  return (matrix.column_stride == 1 && matrix.row_stride >= columns) ||
         (matrix.row_stride == 1 && matrix.column_stride >= rows);
}

// In both, every matrix has lines, and those of `out` are its rows.

// For float32, on all threads or on one.
void onednn_product(const ProductShape& shape, const Matrix& out, const Matrix& a, const Matrix& b,
                    bool add, bool threaded);

// For float64, on one thread and with the vectors that the compiler's baseline has.
void eigen_product(const ProductShape& shape, const Matrix& out, const Matrix& a, const Matrix& b,
                   bool add);

}  // namespace finegrad::kernels
