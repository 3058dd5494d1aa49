// One reverse sweep: finds the nodes between the outputs and what is asked for, and runs their
// rules from the newest to the oldest.
//
// Each node has a slot for its gradient. A view that is asked for, or has a hook, gets a slot too
// (a tap): edges that descend from that view lead there, and from there to the node's own.
#pragma once

#include <list>
#include <map>

#include "finegrad/autograd/grad.h"
#include "finegrad/autograd/history.h"
#include "finegrad/ops/backward.h"

namespace finegrad {

struct Hooks : std::list<std::pair<Edge, Hook>> {};  // the edges name no node

class Sweep {
 public:
  // With no `asked`, every leaf is, and keeps its gradient.
  Sweep(std::span<const Tensor> outputs, std::optional<std::span<const Edge>> asked,
        GradOptions options);

  std::vector<Tensor> run(std::span<const Tensor> seeds);

 private:
  // What is done with a slot's gradient before it flows on.
  struct Watch {
    int32_t slot;
    int32_t parent;  // for a tap, the slot that it flows to
    std::vector<size_t> results;
  };
  using Watches = std::map<Lineage, Watch, std::greater<>>;  // views before those they come from

  void watch(int32_t position, const Edge& edge, std::optional<size_t> result);
  int32_t route(int32_t position, Lineage lineage) const;
  void watch_hooks(int32_t position, const Node& node);
  void connect();
  void seed(std::span<const Tensor> seeds);
  void run_watches(int32_t position, Node& node);
  void run_hooks(int32_t slot, Node& node, Lineage lineage);
  void run_rule(int32_t position, Node& node, const int32_t* targets);

  // Not a byte, whose stores the compiler would have to assume change everything.
  using Flags = uint16_t;
  enum Flag : Flags { kNeeded = 1, kWatched = 2, kRuns = 4, kTapped = 8 };

  std::vector<Tensor> outputs_;
  std::vector<Edge> output_edges_;  // keep the nodes alive, whatever a custom backward writes
  std::optional<std::span<const Edge>> asked_;
  bool retain_;
  History history_;
  std::vector<Flags> flags_;
  std::vector<int32_t> output_slots_;
  std::unordered_map<int32_t, Watches> watches_;
  Gradients gradients_;
  std::vector<Tensor> results_;
};

}  // namespace finegrad
