#include "finegrad/ops/memory_order.h"

#include "finegrad/ops/compose.h"
#include "finegrad/ops/record.h"

namespace finegrad {

Tensor copy_as(const Tensor& x, const Layout& layout, DType dtype) {
  Tensor result = allocate(layout, dtype);
  run_copy(result.view(), x.view());
  if (is_floating(dtype) && records(x)) result.root().node = relay_node(layout, dtype, x.edge());
  return result;
}

Tensor relabel_transposed(const Tensor& result, int64_t a, int64_t b) {
  return relabel(result, transpose(result, a, b).layout());
}

bool is_row_major(const Tensor& x) { return Layout::dense_like(x.layout())->contiguous; }

void expect_row_major(std::string_view op, const Tensor& x) {
  expect(is_row_major(x), op, "dimensions in row-major order", "strides ", x.strides());
}

Tensor in_order_of(const Tensor& model, const Tensor& result) {
  if (is_row_major(model)) return result;
  Tensor ordered = full_like(model, false, result.dtype());
  assign(ordered, result);
  return ordered;
}

Tensor column_major(const Tensor& matrices) {
  const Tensor rows = transpose(matrices, -2, -1);
  if (rows.layout()->contiguous) return matrices;
  return relabel_transposed(contiguous(rows), -2, -1);
}

}  // namespace finegrad
