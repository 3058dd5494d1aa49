// Lanes that share a factor, or add to the same place, are one larger product.
#include "finegrad/plan/lowering.h"

namespace finegrad::plan {
namespace {

MatrixStream matrix(Lowering& lowering, const Batch& batch, Id slot) {
  const Spread spread = lowering.spread(batch, slot);
  const LayoutData& layout = *spread.pattern->layout;
  return {spread.start,
          spread.lanes,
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
      positions.push_back(position(matrix.lanes, lane) + i * along.stride);
  }
  along = lowering.axis(std::move(positions));
  matrix.packed = along.table != nullptr;
}

bool overlaps_itself(const MatrixStream& matrix) {
  return Layout({matrix.rows.count, matrix.columns.count},
                {std::abs(matrix.rows.stride), std::abs(matrix.columns.stride)})
      ->may_overlap();
}

}  // namespace

ProductStep lower_product(Lowering& lowering, const Batch& batch) {
  const Graph& graph = lowering.graph;
  ProductStep step{graph.values[graph.outputs_of(lowering.task(batch))[0].data.value].dtype,
                   lowering.write(batch) != Write::Store,
                   false,
                   matrix(lowering, batch, 0),
                   matrix(lowering, batch, 1),
                   matrix(lowering, batch, 2)};
  lowering.program.work +=
      step.out.lanes.count * step.a.rows.count * step.a.columns.count * step.b.columns.count;
  if (batch.lanes.size() == 1) return step;
  if (is_shared(step.out)) {
    absorb_lanes(lowering, step.a, &MatrixStream::columns);
    absorb_lanes(lowering, step.b, &MatrixStream::rows);
  } else if (is_shared(step.b)) {
    absorb_lanes(lowering, step.out, &MatrixStream::rows);
    absorb_lanes(lowering, step.a, &MatrixStream::rows);
  } else if (is_shared(step.a)) {
    absorb_lanes(lowering, step.out, &MatrixStream::columns);
    absorb_lanes(lowering, step.b, &MatrixStream::columns);
  } else {
    step.parallel = lowering.lanes_write_apart(batch);
    return step;
  }
  step.out.packed = step.out.packed || overlaps_itself(step.out);
  step.out.lanes = step.a.lanes = step.b.lanes = {1, 0, nullptr};
  return step;
}

}  // namespace finegrad::plan
