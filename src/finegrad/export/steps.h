// The steps that are not elementwise, as ops on their operands. The first `lanes` dimensions of
// each operand are the step's lanes.
#pragma once

#include "finegrad/export/terms.h"

namespace finegrad::exporting {

// `full` is the shape of the lanes, then the product's rows, its columns, and the length of its
// sums. Lanes are summed over in each dimension that `summed` marks.
Term translate_product(Writer& out, Term a, Term b, const Shape& full,
                       const std::vector<bool>& summed);

struct RoutineCall {
  std::shared_ptr<const Routine> routine;
  Shape lanes;
  std::vector<Term> inputs;   // stretched except across lanes
  std::vector<Term> outputs;  // only their shapes, without the lanes, and their dtypes
};

// One of finegrad's own becomes PyTorch's op of that meaning. One of the host's becomes a Routine
// statement, with the arguments (inputs, the shape and dtype of each in a lane, the same for the
// outputs, whether each input has a first dimension of lanes); it gives the outputs with such a
// dimension. A single lane has none.
std::vector<Term> translate_routine(Writer& out, const RoutineCall& call);

}  // namespace finegrad::exporting
