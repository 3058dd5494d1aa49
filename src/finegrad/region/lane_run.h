// Takes calls through a path tree. Calls that go the same way run together, and part where their
// values do, so none runs an arm that it would not take.
#pragma once

#include <functional>

#include "finegrad/region/path_tree.h"

namespace finegrad::region {

// Where the outputs go of the calls that end on a path. Each is a vector.
using Destination = std::function<std::span<const LaneArray>(const Path& path)>;

// Runs the calls from `begin` to `end` on this thread. False if one fails or leaves the tree's
// paths; the outputs are then incomplete.
bool run_lanes(const PathTree& tree, int64_t begin, int64_t end, std::span<const LaneArray> inputs,
               const Destination& destination);

// The tree as a step of a plan. Its calls are spread over threads, and one that does not end in
// `outcome` abandons the replay.
std::shared_ptr<const Routine> as_routine(std::shared_ptr<const PathTree> tree, size_t outcome);

}  // namespace finegrad::region
