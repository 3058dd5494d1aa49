#include "finegrad/ops/memory_order.h"

#include "finegrad/ops/compose.h"
#include "finegrad/ops/record.h"

namespace finegrad {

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
  const Tensor copy = contiguous(rows);
  return relabel(copy, transpose(copy, -2, -1).layout());
}

}  // namespace finegrad
