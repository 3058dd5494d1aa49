// Lanes that share a factor, or add to the same place, are one larger product.
#include "finegrad/plan/lowering.h"

namespace finegrad::plan {
namespace {

MatrixStream matrix(const Spread& spread) {
  const LayoutData& layout = *spread.pattern->layout;
  return {spread.lanes,
          {layout.sizes[0], layout.strides[0] * spread.pitch, nullptr},
          {layout.sizes[1], layout.strides[1] * spread.pitch, nullptr}};
}

bool is_shared(const MatrixStream& matrix) {
  return matrix.lanes.table == nullptr && matrix.lanes.stride == 0;
}

// Lays the lanes end to end along one side.
void absorb_lanes(Lowering& lowering, MatrixStream& matrix, Axis MatrixStream::* side) {
  Axis& along = matrix.*side;
  std::vector<int64_t> positions;
  positions.reserve(matrix.lanes.count * along.count);
  for (int64_t lane = 0; lane < matrix.lanes.count; ++lane) {
    for (int64_t i = 0; i < along.count; ++i)
      positions.push_back(matrix.lanes[lane] + i * along.stride);
  }
  along = lowering.axis(positions);
  matrix.packed = along.table != nullptr;
}

bool overlaps_itself(const MatrixStream& matrix) {
  return Layout({matrix.rows.count, matrix.columns.count},
                {std::abs(matrix.rows.stride), std::abs(matrix.columns.stride)})
      ->may_overlap();
}

Product make_product(Lowering& lowering, const Batch& batch, std::span<const Spread> spreads) {
  Product product{spreads[0].dtype,
                  lowering.write(batch) != Write::Store,
                  false,
                  matrix(spreads[0]),
                  matrix(spreads[1]),
                  matrix(spreads[2])};
  if (batch.lanes.size() == 1) return product;
  if (is_shared(product.out)) {
    absorb_lanes(lowering, product.a, &MatrixStream::columns);
    absorb_lanes(lowering, product.b, &MatrixStream::rows);
  } else if (is_shared(product.b)) {
    absorb_lanes(lowering, product.out, &MatrixStream::rows);
    absorb_lanes(lowering, product.a, &MatrixStream::rows);
  } else if (is_shared(product.a)) {
    absorb_lanes(lowering, product.out, &MatrixStream::columns);
    absorb_lanes(lowering, product.b, &MatrixStream::columns);
  } else {
    product.parallel = lowering.lanes_write_apart(batch);
    return product;
  }
  product.out.packed = product.out.packed || overlaps_itself(product.out);
  product.out.lanes = product.a.lanes = product.b.lanes = {1, 0, nullptr};
  return product;
}

}  // namespace

ProductStep lower_product(Lowering& lowering, const Batch& batch) {
  Program& program = lowering.program;
  const Lowering::Operands operands = lowering.operands(batch);
  if (operands.body == kNoId) {
    operands.body = static_cast<Id>(program.products.size());
    program.products.push_back(make_product(lowering, batch, operands.spreads));
  }
  const Product& product = program.products[operands.body];
  program.work += product.out.lanes.count * product.a.rows.count * product.a.columns.count *
                  product.b.columns.count;
  return {&product, operands.starts};
}

}  // namespace finegrad::plan
