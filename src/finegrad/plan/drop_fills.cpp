#include "finegrad/plan/stages.h"

namespace finegrad::plan {
namespace {

constexpr int64_t kSmallestDroppedFill = 1024;

bool fills_with_zeros(const Graph& graph, const Task& task) {
  if (task.kind != Kind::Map || task.write != Write::Store || task.outputs != 1 ||
      !graph.formulas[task.detail].terms.empty()) {
    return false;
  }
  const Operand& out = graph.outputs_of(task)[0];
  const Value& cell = graph.values[out.data.value];
  return cell.cell && cell.size >= kSmallestDroppedFill && !out.shifted() &&
         graph.pattern(out.data).layout->covers(cell.size) &&
         graph.values[graph.inputs_of(task)[0].data.value].zero;
}

// Whether the batch gives each element of one cell exactly one term. Products that all go to the
// same place count, as they are merged into one.
bool covers_once(const Graph& graph, const Batch& batch) {
  const Task& first = graph.tasks[batch.lanes[0]];
  const auto target = [&](size_t lane) {
    return graph.outputs_of(graph.tasks[batch.lanes[lane]])[0];
  };
  const Operand start = target(0);
  const Pattern& pattern = graph.pattern(start.data);
  if (start.shifted() || !pattern.table.empty() || pattern.layout->rank() == kMaxRank) return false;
  const int64_t step = batch.lanes.size() == 1 ? 0 : target(1).data.offset - start.data.offset;
  for (size_t lane = 0; lane < batch.lanes.size(); ++lane) {
    const Place place = target(lane).data;
    if (place.value != start.data.value ||
        place.offset != start.data.offset + static_cast<int64_t>(lane) * step) {
      return false;
    }
  }
  Dims sizes = pattern.layout->sizes;
  Dims strides = pattern.layout->strides;
  if (step != 0 || first.kind != Kind::Product) {
    sizes.push_back(std::ssize(batch.lanes));
    strides.push_back(std::abs(step));
  }
  return Layout(sizes, strides)->covers(graph.values[start.data.value].size);
}

}  // namespace

void drop_fills(const Graph& graph, Schedule& steps) {
  std::vector<Id> untouched_since(graph.values.size(), kNoId);  // the fill
  std::vector<bool> dropped(graph.tasks.size());
  for (Batch& batch : steps) {
    for (const Id lane : batch.lanes) {
      graph.for_each_read(graph.tasks[lane],
                          [&](const Place& place) { untouched_since[place.value] = kNoId; });
    }
    if (const Task& first = graph.tasks[batch.lanes[0]]; first.write == Write::Sum) {
      const Id fill = untouched_since[graph.outputs_of(first)[0].data.value];
      batch.overwrites = fill != kNoId && covers_once(graph, batch);
      if (batch.overwrites) dropped[fill] = true;
    }
    for (const Id lane : batch.lanes) {
      const Task& task = graph.tasks[lane];
      for (const Operand& out : graph.outputs_of(task)) {
        untouched_since[out.data.value] = fills_with_zeros(graph, task) ? lane : kNoId;
      }
    }
  }
  for (Batch& batch : steps) std::erase_if(batch.lanes, [&](Id lane) { return dropped[lane]; });
  std::erase_if(steps, [](const Batch& batch) { return batch.lanes.empty(); });
}

}  // namespace finegrad::plan
