// A directed graph in compressed rows, and its strongly connected components.
#pragma once

#include <span>
#include <vector>

#include "finegrad/trace/trace.h"

namespace finegrad::plan {

struct Arc {
  Id from, to;
};

class Digraph {
 public:
  Digraph(size_t vertices, std::span<const Arc> arcs);

  size_t size() const { return starts_.size() - 1; }
  std::span<const Id> after(Id vertex) const {
    return {targets_.data() + starts_[vertex], targets_.data() + starts_[vertex + 1]};
  }

  // Each vertex's component. A component's number is above those of all that it leads to, and
  // otherwise follows the order of the vertices.
  std::vector<Id> components() const;

 private:
  std::vector<Id> starts_;
  std::vector<Id> targets_;
};

}  // namespace finegrad::plan
