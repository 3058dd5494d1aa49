// Statistics and normalisations of the lines of a contiguous floating-point array, each in one
// kernel forward and one back. They use threads when the work pays for them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "finegrad/tensor/dtype.h"

namespace finegrad::kernels {

// The first five give one number for each line, and the others a line.
enum class LineOp : uint8_t {
  Sum,
  Mean,
  Squares,
  SquaredDeviations,
  LogSumExp,
  Softmax,
  LogSoftmax
};
inline constexpr int kLineOpCount = 7;

constexpr bool reduces(LineOp op) { return op < LineOp::Softmax; }

// An array of shape [outer, count, inner], whose lines run along the middle. No size is zero.
struct Lines {
  int64_t outer;
  int64_t count;
  int64_t inner;
};

// What a derivative does not read may be null.
struct LineArgs {
  std::byte* out;
  const std::byte* x;
  const std::byte* result = nullptr;
  const std::byte* grad = nullptr;  // of the result
  bool add = false;
};

// out = op(x)
void run_lines(LineOp op, DType dtype, const Lines& lines, const LineArgs& args);
// out = the gradient of x, or out += that if `add`.
void differentiate_lines(LineOp op, DType dtype, const Lines& lines, const LineArgs& args);

// Layer normalisation of rows, or without `centred` RMS normalisation.
struct Norm {
  int64_t rows;
  int64_t count;
  bool centred;
  const std::byte* x;
  const std::byte* scale;  // may be null
  std::byte* moments;      // each row's mean and reciprocal deviation
};

// Null for a gradient that is not wanted. Those of the scale and the bias are always added to.
struct NormGradients {
  const std::byte* grad;  // of the result
  std::byte* x;
  bool add_to_x;
  std::byte* scale;
  std::byte* bias;
};

// Fills `out` and the moments. `bias` may be null.
void run_norm(DType dtype, const Norm& norm, const std::byte* bias, double eps, std::byte* out);
void differentiate_norm(DType dtype, const Norm& norm, const NormGradients& gradients);

// The same on one thread, for the active SIMD target.
struct LineKernels {
  using Kernel = void (*)(const Lines&, const LineArgs&);
  Kernel value[kLineOpCount];
  Kernel derivative[kLineOpCount];
  void (*norm)(const Norm&, const std::byte* bias, double eps, std::byte* out);
  void (*norm_derivative)(const Norm&, const NormGradients&);
};
extern LineKernels active_lines[kDTypeCount];

void install_lines();

}  // namespace finegrad::kernels
