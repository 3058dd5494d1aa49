#include "finegrad/plan/digraph.h"

#include <numeric>

namespace finegrad::plan {

Digraph::Digraph(size_t vertices, std::span<const Arc> arcs)
    : starts_(vertices + 2), targets_(arcs.size()) {
  for (const Arc& arc : arcs) ++starts_[arc.from + 2];
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  for (const Arc& arc : arcs) targets_[starts_[arc.from + 1]++] = arc.to;
  starts_.pop_back();
}

// Tarjan's algorithm, with its own stack: a chain may be millions of vertices long.
std::vector<Id> Digraph::components() const {
  struct Visit {
    Id vertex, number, next_arc;
  };
  std::vector<Id> component(size(), kNoId);
  std::vector<Id> lowest(size(), kNoId);
  std::vector<Id> unassigned;
  std::vector<Visit> path;
  Id numbered = 0;
  Id found = 0;
  const auto enter = [&](Id vertex) {
    lowest[vertex] = numbered;
    path.push_back({vertex, numbered++, starts_[vertex]});
    unassigned.push_back(vertex);
  };
  for (Id start = 0; start < size(); ++start) {
    if (lowest[start] == kNoId) enter(start);
    while (!path.empty()) {
      Visit& visit = path.back();
      const Id vertex = visit.vertex;
      if (visit.next_arc < starts_[vertex + 1]) {
        const Id next = targets_[visit.next_arc];
        if (lowest[next] == kNoId) {
          enter(next);  // the arc is looked at again on the way back
          continue;
        }
        if (component[next] == kNoId) lowest[vertex] = std::min(lowest[vertex], lowest[next]);
        ++visit.next_arc;
        continue;
      }
      if (lowest[vertex] == visit.number) {
        for (; component[vertex] == kNoId; unassigned.pop_back())
          component[unassigned.back()] = found;
        ++found;
      }
      path.pop_back();
    }
  }
  return component;
}

}  // namespace finegrad::plan
