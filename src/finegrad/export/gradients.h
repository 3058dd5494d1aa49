// The backward plans of a recorded call, made ahead of time.
#pragma once

#include "finegrad/jit/call_plan.h"

namespace finegrad::exporting {

// For one choice of a part's roots that get a gradient.
struct BackwardPlan {
  std::vector<bool> seeded;
  std::vector<bool> reached;  // of the part's inputs
  std::shared_ptr<const plan::Source> source;
};

// For each part: the plan for all of its roots, then others for a few of them. Nothing if a sweep
// cannot be replayed.
std::optional<std::vector<std::vector<BackwardPlan>>> plan_backwards(
    const CallPlan& plan, std::span<const Tensor> examples);

}  // namespace finegrad::exporting
