// How far batching may reach.
#pragma once

#include "finegrad/plan/graph.h"

namespace finegrad::plan {

// A task with a larger result gains nothing from lanes, which would only hold more memory.
inline constexpr int64_t kLargestLane = 32768;

// Cuts the tasks, in recorded order, into windows that run one after another, and returns where
// each ends. A step with all the lanes of a loop over wide tensors would push its results out of
// the cache before the next step reads them. Narrow tasks lose more without lanes, and are not cut.
std::vector<Id> find_windows(const Graph& graph);

}  // namespace finegrad::plan
