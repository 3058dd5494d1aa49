// The matrices are small, and often one to a call. So these are the textbook loops on a copy, which
// have nothing to set up.
#include "finegrad/ops/factor.h"

#include <cmath>
#include <limits>

#include "finegrad/tensor/error.h"
#include "finegrad/tensor/pool.h"

namespace finegrad {
namespace {

// Where member `index` of a batch starts; the members are the last `rank` dimensions.
std::byte* member(const Array& batch, int rank, int64_t index) {
  int64_t offset = 0;
  for (int dim = batch.layout->rank() - rank - 1; dim >= 0; --dim) {
    offset += index % batch.layout->sizes[dim] * batch.layout->strides[dim];
    index /= batch.layout->sizes[dim];
  }
  return batch.data + offset * size_of(batch.dtype);
}

// One matrix of a batch at a time, in double precision.
template <class T>
class Matrix {
 public:
  explicit Matrix(const Array& batch)
      : rows(batch.layout->sizes[batch.layout->rank() - 2]),
        columns(batch.layout->sizes.back()),
        memory_(rows * columns * sizeof(double)) {}

  double* operator[](int64_t row) const {
    return reinterpret_cast<double*>(memory_.data()) + row * columns;
  }
  void load(const Array& batch, int64_t index) const {
    pair_with(batch, index, [](double& own, T& other) { own = other; });
  }
  void store(const Array& batch, int64_t index) const {
    pair_with(batch, index, [](double& own, T& other) { other = static_cast<T>(own); });
  }
  void swap_rows(int64_t a, int64_t b) const {
    std::swap_ranges((*this)[a], (*this)[a] + columns, (*this)[b]);
  }
  // Row `to` loses `factor` times row `from`, from column `first` on.
  void subtract_row(int64_t to, double factor, int64_t from, int64_t first = 0) const {
    double* target = (*this)[to];
    const double* source = (*this)[from];
#pragma omp simd
    for (int64_t j = first; j < columns; ++j) target[j] -= factor * source[j];
  }
  // A pivot must be above this, or a factorisation in `T` could have rounded it to zero.
  double least_pivot(double scale) const {
    return 4 * static_cast<double>(rows) * std::numeric_limits<T>::epsilon() * scale;
  }

  const int64_t rows, columns;

 private:
  template <class F>
  void pair_with(const Array& batch, int64_t index, F f) const {
    T* start = reinterpret_cast<T*>(member(batch, 2, index));
    const int64_t row_stride = batch.layout->strides[batch.layout->rank() - 2];
    const int64_t column_stride = batch.layout->strides.back();
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j)
        f((*this)[i][j], start[i * row_stride + j * column_stride]);
    }
  }

  pool::Buffer memory_;
};

// Gaussian elimination with partial pivoting, which leaves the upper triangle of `a` as U. Each row
// operation is done to `b` too, if there is one. Returns the sign of the permutation.
template <class T>
double eliminate(const Matrix<T>& a, const Matrix<T>* b) {
  double sign = 1;
  for (int64_t k = 0; k < a.rows; ++k) {
    int64_t pivot = k;
    for (int64_t i = k + 1; i < a.rows; ++i) {
      if (std::abs(a[i][k]) > std::abs(a[pivot][k])) pivot = i;
    }
    if (pivot != k) {
      a.swap_rows(k, pivot);
      if (b != nullptr) b->swap_rows(k, pivot);
      sign = -sign;
    }
    for (int64_t i = k + 1; i < a.rows; ++i) {
      const double factor = a[i][k] / a[k][k];
      a.subtract_row(i, factor, k, k + 1);
      if (b != nullptr) b->subtract_row(i, factor, k);
    }
  }
  return sign;
}

template <class T>
void substitute_back(const Matrix<T>& upper, const Matrix<T>& b) {
  for (int64_t i = upper.rows - 1; i >= 0; --i) {
    for (int64_t k = i + 1; k < upper.rows; ++k) b.subtract_row(i, upper[i][k], k);
    for (int64_t j = 0; j < b.columns; ++j) b[i][j] /= upper[i][i];
  }
}

// Replaces `a` with its lower factor, reading only its lower triangle. False if there is none.
template <class T>
bool cholesky_in_place(const Matrix<T>& a) {
  double scale = 0;
  for (int64_t i = 0; i < a.rows; ++i) scale = std::max(scale, a[i][i]);
  for (int64_t i = 0; i < a.rows; ++i) {
    for (int64_t j = 0; j <= i; ++j) {
      double rest = a[i][j];
      for (int64_t k = 0; k < j; ++k) rest -= a[i][k] * a[j][k];
      if (i == j && !(rest > a.least_pivot(scale))) return false;
      a[i][j] = i == j ? std::sqrt(rest) : rest / a[j][j];
    }
    std::fill(a[i] + i + 1, a[i] + a.columns, 0.0);
  }
  return true;
}

class Factor final : public Routine {
 public:
  explicit Factor(Factoring kind) : kind_(kind) {}

  std::string_view name() const override {
    constexpr std::string_view kNames[] = {"solve", "solve", "det", "slogdet", "cholesky"};
    return kNames[static_cast<int>(kind_)];
  }

  void run(std::span<const Array> outputs, std::span<const Array> inputs) const override {
    if (inputs[0].dtype == DType::Float32) return run_in<float>(outputs, inputs);
    run_in<double>(outputs, inputs);
  }

 private:
  template <class T>
  void run_in(std::span<const Array> outputs, std::span<const Array> inputs) const {
    const Matrix<T> a(inputs[0]);
    for (int64_t i = 0; i * a.rows * a.columns < inputs[0].layout->numel; ++i) {
      a.load(inputs[0], i);
      if (inputs.size() == 2) {
        const Matrix<T> x(inputs[1]);
        x.load(inputs[1], i);
        decompose(a, &x);
        substitute_back(a, x);
        x.store(outputs[0], i);
      } else if (kind_ != Factoring::Cholesky) {
        determinant(a, outputs, i);
      } else if (cholesky_in_place(a)) {
        a.store(outputs[0], i);
      } else {
        fail("cholesky: expected a positive-definite matrix, got one that is not, or is barely");
      }
    }
  }

  template <class T>
  double decompose(const Matrix<T>& a, const Matrix<T>* b) const {
    double scale = 0;
    bool sound = true;
    for (const double value : std::span(a[0], a.rows * a.columns)) {
      scale = std::max(scale, std::abs(value));
      sound &= std::isfinite(value);
    }
    const double sign = eliminate(a, b);
    for (int64_t i = 0; i < a.rows; ++i) sound &= std::abs(a[i][i]) > a.least_pivot(scale);
    if (!sound && kind_ != Factoring::SolveAgain)
      fail(name(), ": expected a finite, invertible matrix, got one that is not, or is barely");
    return sign;
  }

  template <class T>
  void determinant(const Matrix<T>& a, std::span<const Array> outputs, int64_t index) const {
    const auto give = [&](const Array& output, double value) {
      *reinterpret_cast<T*>(member(output, 0, index)) = static_cast<T>(value);
    };
    double value = decompose<T>(a, nullptr);
    for (int64_t i = 0; i < a.rows; ++i) value *= a[i][i];
    if (kind_ == Factoring::Determinant) return give(outputs[0], value);
    double log = 0;
    for (int64_t i = 0; i < a.rows; ++i) log += std::log(std::abs(a[i][i]));
    give(outputs[0], std::copysign(1.0, value));
    give(outputs[1], log);
  }

  Factoring kind_;
};

}  // namespace

const std::shared_ptr<const Routine>& factoring_routine(Factoring kind) {
  static const std::shared_ptr<const Routine> routines[] = {
      std::make_shared<Factor>(Factoring::Solve), std::make_shared<Factor>(Factoring::SolveAgain),
      std::make_shared<Factor>(Factoring::Determinant),
      std::make_shared<Factor>(Factoring::SignAndLog),
      std::make_shared<Factor>(Factoring::Cholesky)};
  return routines[static_cast<int>(kind)];
}

}  // namespace finegrad
