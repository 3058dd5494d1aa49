// The first turns of a loop often read an initial state that lies elsewhere. Left in their batch,
// they would cost every lane a table, and SIMD its contiguous rows.
#include "finegrad/plan/stages.h"

namespace finegrad::plan {
namespace {

constexpr size_t kFewestLanes = 64;
// At most one lane in so many is split off.
constexpr size_t kLanesPerPeeled = 16;

struct Range {
  size_t begin, end;
};

// The evenly spaced lanes around the middle one.
Range even_part(const Graph& graph, const Batch& batch, Id slot) {
  const auto start = [&](size_t lane) {
    return graph.start_of(graph.all(graph.tasks[batch.lanes[lane]])[slot].data);
  };
  const size_t middle = batch.lanes.size() / 2;
  const int64_t stride = start(middle) - start(middle - 1);
  Range range{middle, middle};
  while (range.begin > 0 && start(range.begin) - start(range.begin - 1) == stride) --range.begin;
  while (range.end < batch.lanes.size() && start(range.end) - start(range.end - 1) == stride)
    ++range.end;
  return range;
}

Range core_of(const Graph& graph, const Batch& batch) {
  const Task& task = graph.tasks[batch.lanes[0]];
  const size_t lanes = batch.lanes.size();
  Range core{0, lanes};
  if (lanes < kFewestLanes || task.kind == Kind::Call) return core;
  for (Id slot = 0; slot < task.outputs + task.inputs; ++slot) {
    const Range even = even_part(graph, batch, slot);
    if (lanes - (even.end - even.begin) > lanes / kLanesPerPeeled) continue;
    core = {std::max(core.begin, even.begin), std::min(core.end, even.end)};
  }
  return core;
}

}  // namespace

void peel(const Graph& graph, Schedule& steps) {
  Schedule peeled;
  peeled.reserve(steps.size());
  for (Batch& batch : steps) {
    const Range core = core_of(graph, batch);
    if (core.end - core.begin == batch.lanes.size()) {
      peeled.push_back(std::move(batch));
      continue;
    }
    const auto target = [&](size_t lane) { return graph.all(graph.tasks[batch.lanes[lane]])[0]; };
    const bool one_target = target(0) == target(1);
    for (const Range part : {Range{0, core.begin}, core, Range{core.end, batch.lanes.size()}}) {
      const auto lanes = std::span(batch.lanes).subspan(part.begin, part.end - part.begin);
      if (lanes.empty()) continue;
      peeled.push_back({{lanes.begin(), lanes.end()},
                        batch.ordered,
                        batch.overwrites && (part.begin == 0 || !one_target)});
    }
  }
  steps = std::move(peeled);
}

}  // namespace finegrad::plan
