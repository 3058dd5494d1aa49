// Rows that are a few other ops, and that C++ has no function for.
#include <limits>
#include <numbers>

#include "finegrad/ops/compose.h"
#include "finegrad/ops/rearrange.h"
#include "native/ops/table.h"

namespace finegrad::python {
namespace {

// PyTorch's own reads global settings, which would keep every caller from replaying. Several of
// torch.distributions call it.
nb::object common_shape(PyObject* shapes) {
  Dims all;
  for (PyObject* item : items_of(shapes)) {
    Dims shape;
    if (!parse(item, shape) || std::ranges::any_of(shape, [](int64_t n) { return n < 0; }))
      return {};
    all = broadcast_shapes("broadcast_shapes", all, shape);
  }
  return size_object(Layout::contiguous(all));
}

Tensor vecdot(In x, In y, int64_t dim) {
  expect_floating("vecdot", x);
  expect_same_dtype("vecdot", x, y);
  return sum(x * y, {dim});
}

// Sums over the last `count` dimensions of `a` and the first of `b`.
Tensor tensordot(In a, In b, PyObject* dims) {
  int64_t count = 0;
  if (!PyLong_CheckExact(dims) || !parse(dims, count) || count < 0 ||
      count > std::min(a.rank(), b.rank()) || a.rank() + b.rank() - 2 * count > kMaxRank ||
      a.numel() == 0 || b.numel() == 0) {
    return {};
  }
  expect_floating("tensordot", a);
  expect_same_dtype("tensordot", a, b);
  const int kept = a.rank() - static_cast<int>(count);
  Dims shape;
  int64_t inner = 1;
  for (int dim = 0; dim < kept; ++dim) shape.push_back(a.size(dim));
  for (int dim = 0; dim < count; ++dim) {
    if (a.size(kept + dim) != b.size(dim)) return {};
    inner *= b.size(dim);
  }
  for (int64_t dim = count; dim < b.rank(); ++dim) shape.push_back(b.size(dim));
  return reshape(matmul(reshape(a, {-1, inner}), reshape(b, {inner, -1})), shape);
}

Tensor column_stack(std::span<const Tensor> tensors) {
  std::vector<Tensor> columns;
  for (In x : tensors) columns.push_back(x.rank() < 2 ? reshape(x, {x.numel(), 1}) : x);
  return cat(columns, 1);
}

Tensor block_diag(std::span<const Tensor> blocks) {
  if (blocks.empty()) return {};
  Dims shape = {0, 0};
  for (In block : blocks) {
    expect_rank("block_diag", block, 2);
    expect_same_dtype("block_diag", blocks[0], block);
    for (const int dim : {0, 1}) shape[dim] = size_sum("block_diag", shape[dim], block.size(dim));
  }
  std::vector<Tensor> rows;
  int64_t before = 0;
  for (In block : blocks) {
    rows.push_back(pad(block, {before, shape[1] - before - block.size(1)}));
    before += block.size(1);
  }
  return cat(rows, 0);
}

// The rows and the columns of the elements on one side of a diagonal.
template <bool kUpper>
Tensor triangle_indices(int64_t rows, int64_t columns, int64_t offset) {
  if (std::min(rows, columns) < 1 || rows > kMostComposed / columns) return {};
  std::vector<int64_t> table;
  std::vector<int64_t> second_row;
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      if (kUpper ? j - i < offset : j - i > offset) continue;
      table.push_back(i);
      second_row.push_back(j);
    }
  }
  if (table.empty()) return {};
  table.insert(table.end(), second_row.begin(), second_row.end());
  return from_bytes(table.data(), {2, std::ssize(second_row)}, DType::Int64);
}

// Zero within `threshold` of zero; elsewhere `x`, moved towards zero if the shrinking is soft.
template <bool kSoft>
Tensor shrink(In x, double threshold) {
  if (!is_floating(x.dtype()) || !(threshold >= 0 && threshold < std::numeric_limits<float>::max()))
    return {};
  return where(abs(x) <= threshold, 0, kSoft ? x - sign(x) * threshold : x);
}

// Twice the height of each trapezoid.
Tensor neighbour_sums(In y, int64_t dim) {
  expect_floating("trapezoid", y);
  const int64_t count = extent("trapezoid", y, dim) - 1;
  expect(count > 0, "trapezoid", "two points or more", "shape ", y.shape());
  return narrow(y, dim, 0, count) + narrow(y, dim, 1, count);
}

Tensor trapezoid(In y, In x, int64_t dim) {
  const bool lines_up = x.shape() == y.shape() || (dim == -1 && x.shape() == Dims{y.size(-1)});
  if (!lines_up) return {};
  return sum(neighbour_sums(y, dim) * diff(x, dim), {dim}) / 2;
}

// The first operand wins a tie, and gets the whole gradient.
template <bool kLarger>
Tensor ignoring_nan(In x, In y) {
  if (!is_floating(x.dtype()) || x.dtype() != y.dtype()) return {};
  return where(logical_or(kLarger ? x >= y : x <= y, isnan(y)), x, y);
}

}  // namespace

void def_composites() {
  def("torch.broadcast_shapes", "*shapes", common_shape);
  def("special.ndtr", "input", [](In x) { return (1 + erf(x * (1 / std::numbers::sqrt2))) * 0.5; });
  def("fmax", "input, other", ignoring_nan<true>);
  def("fmin", "input, other", ignoring_nan<false>);
  def("F.softshrink", "input, lambd=0.5", shrink<true>);
  def("hardshrink F.hardshrink", "input, lambd=0.5", shrink<false>);
  def("torch.triu_indices", "row, col, offset=0, *, ~device=None", triangle_indices<true>);
  def("torch.tril_indices", "row, col, offset=0, *, ~device=None", triangle_indices<false>);
  def("linalg.vecdot", "x, y, *, dim=-1", vecdot);
  def("torch.tensordot", "a, b, dims=2, ~out=None", tensordot);
  def("torch.column_stack", "tensors", column_stack);
  def("torch.block_diag", "*tensors", block_diag);
  def("torch.trapezoid torch.trapz", "y, x, *, dim=-1", trapezoid);
  def("torch.trapezoid torch.trapz", "y, *, dx=1, dim=-1", [](In y, double step, int64_t dim) {
    return sum(neighbour_sums(y, dim), {dim}) * (step / 2);
  });
}

}  // namespace finegrad::python
