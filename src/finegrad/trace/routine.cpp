#include "finegrad/trace/routine.h"

#include "finegrad/tensor/pool.h"

namespace finegrad {

void Routine::run_lanes(int64_t count, std::span<const LaneArray> outputs,
                        std::span<const LaneArray> inputs) const {
  const size_t arguments = outputs.size() + inputs.size();
  const pool::Buffer room(arguments * sizeof(Array));
  const std::span all(reinterpret_cast<Array*>(room.data()), arguments);
  for (int64_t lane = 0; lane < count; ++lane) {
    Array* next = all.data();
    for (const LaneArray& output : outputs) *next++ = output[lane];
    for (const LaneArray& input : inputs) *next++ = input[lane];
    run(all.first(outputs.size()), all.last(inputs.size()));
  }
}

}  // namespace finegrad
