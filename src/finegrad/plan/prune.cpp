#include "finegrad/plan/stages.h"

namespace finegrad::plan {

void prune(Graph& graph) {
  std::vector<bool> read_later(graph.values.size());
  for (size_t value = 0; value < graph.values.size(); ++value) {
    read_later[value] = graph.values[value].kept;
  }
  for (size_t at = graph.tasks.size(); at-- > 0;) {
    Task& task = graph.tasks[at];
    // The other kinds can fail, and the recorded call would then have gone another way.
    if (task.kind == Kind::Map || task.kind == Kind::Product) {
      task.dropped = !read_later[graph.outputs_of(task)[0].data.value];
    }
    if (task.dropped) continue;
    graph.for_each_read(task, [&](const Place& place) { read_later[place.value] = true; });
  }
  std::erase_if(graph.tasks, [](const Task& task) { return task.dropped; });
}

}  // namespace finegrad::plan
