// Calls oneDNN and Eigen.
#include "finegrad/kernels/blas.h"

#include <dnnl.h>
#include <omp.h>

#define EIGEN_DONT_PARALLELIZE
#include <Eigen/Core>

#include "finegrad/tensor/error.h"

namespace finegrad::kernels {
namespace {

bool is_row_major(const Matrix& matrix, int64_t columns) {
  return matrix.column_stride == 1 && matrix.row_stride >= columns;
}

template <int kOrder>
auto eigen_map(const Matrix& matrix, int64_t rows, int64_t columns) {
  using Plain = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, kOrder>;
  const int64_t stride = kOrder == Eigen::RowMajor ? matrix.row_stride : matrix.column_stride;
  return Eigen::Map<Plain, Eigen::Unaligned, Eigen::OuterStride<>>(
      static_cast<double*>(matrix.data), rows, columns, Eigen::OuterStride<>(stride));
}

template <class F>
void with_eigen_map(const Matrix& matrix, int64_t rows, int64_t columns, const F& f) {
  if (is_row_major(matrix, columns)) return f(eigen_map<Eigen::RowMajor>(matrix, rows, columns));
  f(eigen_map<Eigen::ColMajor>(matrix, rows, columns));
}

}  // namespace

void onednn_product(const ProductShape& shape, const Matrix& out, const Matrix& a, const Matrix& b,
                    bool add, bool threaded) {
  const bool plain_a = is_row_major(a, shape.k);
  const bool plain_b = is_row_major(b, shape.n);
  // oneDNN takes its thread count from OpenMP, where it belongs to the calling thread.
  const int threads = omp_get_max_threads();
  if (!threaded) omp_set_num_threads(1);
  const dnnl_status_t status =
      dnnl_sgemm(plain_a ? 'N' : 'T', plain_b ? 'N' : 'T', shape.m, shape.n, shape.k, 1,
                 static_cast<const float*>(a.data), plain_a ? a.row_stride : a.column_stride,
                 static_cast<const float*>(b.data), plain_b ? b.row_stride : b.column_stride,
                 add ? 1 : 0, static_cast<float*>(out.data), out.row_stride);
  if (!threaded) omp_set_num_threads(threads);
  if (status == dnnl_out_of_memory) throw std::bad_alloc();
  if (status != dnnl_success) {
    fail("matmul: oneDNN failed with status ", status, " on a product of ", shape.m, "x", shape.k,
         " by ", shape.k, "x", shape.n);
  }
}

void eigen_product(const ProductShape& shape, const Matrix& out, const Matrix& a, const Matrix& b,
                   bool add) {
  auto result = eigen_map<Eigen::RowMajor>(out, shape.m, shape.n);
  if (!add) result.setZero();
  with_eigen_map(a, shape.m, shape.k, [&](const auto& left) {
    with_eigen_map(b, shape.k, shape.n,
                   [&](const auto& right) { result.noalias() += left * right; });
  });
}

}  // namespace finegrad::kernels
