#include "finegrad/ops/factor.h"

#include <Eigen/Cholesky>
#include <Eigen/LU>
#include <limits>

#include "finegrad/ops/compose.h"

namespace finegrad {
namespace {

using Matrix = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

// The matrices of an operand, copied out.
class Stack {
 public:
  explicit Stack(const Array& array)
      : rows_(array.layout->sizes[array.layout->rank() - 2]),
        columns_(array.layout->sizes.back()),
        values_(read_elements<double>(array)) {}

  int64_t size() const { return std::ssize(values_) / (rows_ * columns_); }
  Eigen::Map<Matrix> operator[](int64_t i) {
    return {values_.data() + i * rows_ * columns_, rows_, columns_};
  }
  void write(const Array& to) const { write_elements(to, values_); }

 private:
  int64_t rows_;
  int64_t columns_;
  std::vector<double> values_;
};

// Whether a factorisation in `dtype` could have rounded one of these pivots to zero.
template <class Pivots>
bool is_degenerate(const Pivots& pivots, double scale, DType dtype) {
  const double rounding = dtype == DType::Float32 ? std::numeric_limits<float>::epsilon()
                                                  : std::numeric_limits<double>::epsilon();
  return !(pivots.array().abs() > 4 * static_cast<double>(pivots.size()) * rounding * scale).all();
}

class Factor final : public Routine {
 public:
  explicit Factor(Factoring kind) : kind_(kind) {}

  std::string_view name() const override {
    constexpr std::string_view kNames[] = {"solve", "solve", "det", "slogdet", "cholesky"};
    return kNames[static_cast<int>(kind_)];
  }

  void run(std::span<const Array> outputs, std::span<const Array> inputs) const override {
    if (kind_ == Factoring::Cholesky) return cholesky(outputs[0], inputs[0]);
    if (inputs.size() == 2) return solve(outputs[0], inputs[0], inputs[1]);
    determinant(outputs, inputs[0]);
  }

 private:
  using Lu = Eigen::PartialPivLU<Matrix>;

  void decompose(Lu& lu, const Eigen::Map<Matrix>& a, DType dtype) const {
    lu.compute(a);
    if (kind_ == Factoring::SolveAgain) return;
    if (!a.allFinite() || is_degenerate(lu.matrixLU().diagonal(), a.cwiseAbs().maxCoeff(), dtype)) {
      fail(name(), ": expected a finite, invertible matrix, got one that is not, or is barely");
    }
  }

  void solve(const Array& output, const Array& matrices, const Array& right_sides) const {
    Stack a(matrices);
    Stack x(right_sides);
    Lu lu;
    for (int64_t i = 0; i < a.size(); ++i) {
      decompose(lu, a[i], output.dtype);
      x[i] = lu.solve(x[i]);
    }
    x.write(output);
  }

  void determinant(std::span<const Array> outputs, const Array& matrices) const {
    Stack a(matrices);
    std::vector<double> values;
    std::vector<double> logs;
    Lu lu;
    for (int64_t i = 0; i < a.size(); ++i) {
      decompose(lu, a[i], matrices.dtype);
      const double value = lu.determinant();
      values.push_back(kind_ == Factoring::Determinant ? value : std::copysign(1.0, value));
      if (outputs.size() == 2) logs.push_back(lu.matrixLU().diagonal().array().abs().log().sum());
    }
    write_elements(outputs[0], values);
    if (outputs.size() == 2) write_elements(outputs[1], logs);
  }

  static void cholesky(const Array& output, const Array& matrices) {
    Stack a(matrices);
    Eigen::LLT<Matrix> llt;
    for (int64_t i = 0; i < a.size(); ++i) {
      llt.compute(a[i]);
      if (llt.info() != Eigen::Success || is_degenerate(llt.matrixLLT().diagonal().cwiseAbs2(),
                                                        a[i].diagonal().maxCoeff(), output.dtype)) {
        fail("cholesky: expected a positive-definite matrix, got one that is not, or is barely");
      }
      a[i] = llt.matrixL();
    }
    a.write(output);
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
