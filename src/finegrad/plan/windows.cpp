#include "finegrad/plan/windows.h"

#include <unordered_map>

namespace finegrad::plan {
namespace {

// The elements that a window makes: few enough for the cache, and enough for threads to share.
constexpr int64_t kWindow = int64_t{1} << 19;
// A step's fixed cost, in elements.
constexpr int64_t kStepCost = 64;
// A cut must leave this many times more work than it could cost.
constexpr int64_t kWorkPerLoss = 4;

// The elements that only lanes let a task use well: those in short rows.
int64_t scattered_elements(const Graph& graph, const Task& task) {
  int64_t count = 0;
  for (const Operand& operand : graph.all(task)) {
    const Pattern& pattern = graph.pattern(operand.data);
    if (pattern.row_length() < kLongRow) count += pattern.numel();
  }
  return count;
}

// The elements that two products would read or add to once, if they were merged.
int64_t shared_elements(const Graph& graph, const Task& a, const Task& b) {
  int64_t count = 0;
  for (size_t i = 0; i < graph.all(a).size(); ++i) {
    if (graph.all(a)[i] == graph.all(b)[i]) count += graph.pattern(graph.all(a)[i].data).numel();
  }
  return count;
}

}  // namespace

std::vector<Id> find_windows(const Graph& graph) {
  std::vector<Id> ends;
  std::unordered_map<uint32_t, const Task*> last_products;  // by site
  int64_t made = 0;
  int64_t loss = 0;  // were each task to run alone
  for (Id at = 0; at < graph.tasks.size(); ++at) {
    const Task& task = graph.tasks[at];
    loss += kStepCost;
    if (task.kind != Kind::Product) {
      loss += scattered_elements(graph, task);
    } else if (const Task* last = std::exchange(last_products[task.site], &task)) {
      loss += shared_elements(graph, task, *last);
    }
    for (const Operand& out : graph.outputs_of(task)) {
      const Value& value = graph.values[out.data.value];
      if (!value.cell && value.size <= kLargestLane) made += value.size;
    }
    if (made < kWindow) continue;
    if (made >= kWorkPerLoss * loss) ends.push_back(at + 1);
    made = loss = 0;
  }
  ends.push_back(static_cast<Id>(graph.tasks.size()));
  return ends;
}

}  // namespace finegrad::plan
