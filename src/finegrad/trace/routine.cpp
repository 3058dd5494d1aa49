#include "finegrad/trace/routine.h"

#include <vector>

namespace finegrad {

void Routine::run_lanes(int64_t count, std::span<const LaneArray> outputs,
                        std::span<const LaneArray> inputs) const {
  std::vector<Array> arrays(outputs.size() + inputs.size());
  const std::span<const Array> all = arrays;
  for (int64_t lane = 0; lane < count; ++lane) {
    Array* next = arrays.data();
    for (const LaneArray& output : outputs) *next++ = output[lane];
    for (const LaneArray& input : inputs) *next++ = input[lane];
    run(all.first(outputs.size()), all.last(inputs.size()));
  }
}

}  // namespace finegrad
