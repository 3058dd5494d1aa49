// Shares the lines of an array among threads.
#include "finegrad/kernels/lines.h"

#include <algorithm>
#include <cstring>

#include "finegrad/kernels/rows.h"
#include "finegrad/kernels/threads.h"
#include "finegrad/tensor/pool.h"

namespace finegrad::kernels {

constinit LineKernels active_lines[kDTypeCount] = {};

namespace {

// Of one element, in the units of threads_for.
constexpr int64_t kCost = 4;

template <class Byte>
Byte* moved(Byte* data, int64_t bytes) {
  return data == nullptr ? nullptr : data + bytes;
}

void share(LineKernels::Kernel kernel, LineOp op, DType dtype, const Lines& lines,
           const LineArgs& args) {
  const int threads = threads_for(kCost * lines.outer * lines.count * lines.inner);
  if (threads == 1) return kernel(lines, args);
  parallel_for(lines.outer, threads, [&](int64_t begin, int64_t end) {
    const int64_t in_x = begin * lines.count * lines.inner * size_of(dtype);
    const int64_t in_result = reduces(op) ? in_x / lines.count : in_x;
    kernel({end - begin, lines.count, lines.inner},
           {args.out + (args.grad == nullptr ? in_result : in_x), moved(args.x, in_x),
            moved(args.result, in_result), moved(args.grad, in_result), args.add});
  });
}

Norm rows_of(Norm norm, DType dtype, int64_t begin, int64_t end) {
  norm.rows = end - begin;
  norm.x += begin * norm.count * size_of(dtype);
  norm.moments += 2 * begin * size_of(dtype);
  return norm;
}

}  // namespace

void run_lines(LineOp op, DType dtype, const Lines& lines, const LineArgs& args) {
  share(active_lines[static_cast<int>(dtype)].value[static_cast<int>(op)], op, dtype, lines, args);
}

void differentiate_lines(LineOp op, DType dtype, const Lines& lines, const LineArgs& args) {
  share(active_lines[static_cast<int>(dtype)].derivative[static_cast<int>(op)], op, dtype, lines,
        args);
}

void run_norm(DType dtype, const Norm& norm, const std::byte* bias, double eps, std::byte* out) {
  const int threads = threads_for(kCost * norm.rows * norm.count);
  parallel_for(norm.rows, threads, [&](int64_t begin, int64_t end) {
    active_lines[static_cast<int>(dtype)].norm(rows_of(norm, dtype, begin, end), bias, eps,
                                               out + begin * norm.count * size_of(dtype));
  });
}

// Each part of the rows sums the parameters' gradients apart, and the sums are added in order.
void differentiate_norm(DType dtype, const Norm& norm, const NormGradients& gradients) {
  const auto kernel = active_lines[static_cast<int>(dtype)].norm_derivative;
  const int64_t parts = std::min<int64_t>(threads_for(kCost * norm.rows * norm.count), norm.rows);
  if (parts == 1) return kernel(norm, gradients);
  const int64_t row = norm.count * size_of(dtype);
  const pool::Buffer sums(2 * parts * row);
  std::memset(sums.data(), 0, 2 * parts * row);
  parallel_for(parts, static_cast<int>(parts), [&](int64_t first, int64_t last) {
    const int64_t begin = norm.rows * first / parts;
    std::byte* own = sums.data() + 2 * first * row;
    kernel(rows_of(norm, dtype, begin, norm.rows * last / parts),
           {gradients.grad + begin * row, moved(gradients.x, begin * row), gradients.add_to_x, own,
            own + row});
  });
  for (int64_t i = 0; i < 2 * parts; ++i) {
    std::byte* total = i % 2 == 0 ? gradients.scale : gradients.bias;
    if (total == nullptr) continue;
    map_kernel(Op::Add, dtype, dtype)(total, total, sums.data() + i * row, nullptr, norm.count, 0);
  }
}

}  // namespace finegrad::kernels
