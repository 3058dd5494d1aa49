// One reverse sweep: finds the nodes between the outputs and what is asked for, and runs their
// rules from the newest to the oldest.
//
// Each node has a slot for its gradient. A view that is asked for, or has a hook, gets a slot too
// (a tap): edges that descend from that view lead there, and from there to the node's own. The tap
// of a view whose elements overlap is laid out like its anchor, and edges reach it by a detour.
#pragma once

#include <limits>
#include <list>
#include <map>

#include "finegrad/autograd/grad.h"
#include "finegrad/autograd/history.h"
#include "finegrad/ops/backward.h"

namespace finegrad {

struct Hooks : std::list<std::pair<Edge, Hook>> {};  // the edges name no node

// What a sweep is asked for to give the gradients of whole leaves.
std::vector<Edge> whole_leaves(std::span<const Ref<Node>> leaves);

class Sweep {
 public:
  // With no `asked`, every leaf is, and keeps its gradient. A history that is `known` is that of
  // these outputs, and since it was found no other has met its nodes and none has got a hook.
  Sweep(std::span<const Tensor> outputs, std::optional<std::span<const Edge>> asked,
        GradOptions options, std::optional<History> known = {});

  std::vector<Tensor> run(std::span<const Tensor> seeds);

  // A sweep may instead run in stages, for a caller who learns the seeds of some outputs only after
  // it has been told the gradients that others send to them. `stage` comes first, with each
  // output's level as `components` gives it. Gradients stop at what is asked from `first_sink` on.
  void stage(std::span<const int32_t> levels, size_t first_sink);
  void seed(size_t output, const Tensor& gradient);
  // Runs all that needs no seed of a lower level.
  void run_down_to(int32_t level);
  // The gradient that has reached one of `asked`, or an undefined tensor. It does not flow on.
  Tensor withdraw(size_t asked);

  // A sweep for leaves may instead run in two halves. The first gives the gradients of those asked
  // before `first_late`, and leaves to the second whatever work only the others need. Each half
  // gives a tensor for all that were asked, undefined for those of the other half.
  std::vector<Tensor> run_first_half(std::span<const Tensor> seeds, size_t first_late);
  std::vector<Tensor> run_second_half();

  // A gradient that waits for a node's rule, or values that the rule will read.
  struct Held {
    const Node* reader;
    View view;
    bool is_gradient;
  };
  // All that the second half will read.
  std::vector<Held> held() const;

 private:
  // What is done with a slot's gradient before it flows on.
  struct Watch {
    int32_t slot = 0;
    Edge view;
    const Descent* anchor = nullptr;  // if the view's elements overlap
    Ref<Node> dense;                  // has the size and dtype of the anchor
    std::vector<size_t> results;

    // The part of the slot that belongs to the view, or to one that descends from it.
    Edge place(const Edge& edge) const;
  };
  // Views come before those that they descend from.
  using Rank = std::pair<uint32_t, uint64_t>;
  using Watches = std::map<Rank, Watch, std::greater<>>;
  static Rank rank_of(const Lineage& lineage) { return {lineage.serial(), lineage.key()}; }

  struct Detour {
    size_t operand;
    int32_t slot;
    const Watch* tap;
  };

  void connect();
  void seed_all(std::span<const Tensor> seeds);
  void visit(std::span<const int32_t> sequence);
  void run_rule(int32_t position, Node& node, const int32_t* targets);
  void run_plain_rule(int32_t position, Node& node);

  std::vector<bool> find_early(size_t first_late);
  bool postpones(int32_t position, const std::vector<bool>& later);

  int32_t add_slot();
  void watch(int32_t position, const Edge& edge, std::optional<size_t> result);
  void watch_hooks(int32_t position, const Node& node);
  const Watch* tap_for(int32_t position, Lineage lineage) const;
  // The slot for an edge of `user` that leads to the node at `position`.
  int32_t route(int32_t position, int32_t user, size_t operand);
  void add(int32_t position, const Watch* tap, const Edge& edge, const Tensor& gradient);
  void run_with_detours(int32_t position, Node& node);
  void run_hooks(const Watch& watch, const Hooks& hooks);
  void run_watches(int32_t position, Node& node);

  // Not a byte, whose stores the compiler would have to assume change everything.
  using Flags = uint16_t;
  enum Flag : Flags { kNeeded = 1, kWatched = 2, kRuns = 4, kTapped = 8, kDetours = 16 };

  std::vector<Tensor> outputs_;
  std::vector<Edge> output_edges_;  // keep the nodes alive, whatever a custom backward writes
  std::optional<std::span<const Edge>> asked_;
  bool retain_;
  History history_;
  PoolVector<Flags> flags_;
  std::vector<int32_t> output_positions_;
  std::unordered_map<int32_t, Watches> watches_;
  std::unordered_map<int32_t, std::vector<Detour>> detours_;
  Gradients gradients_;
  std::vector<Tensor> results_;

  std::vector<int32_t> stages_;   // of each node
  std::vector<int32_t> waiting_;  // the nodes that are yet to run, the next one last
  std::vector<Node*> postponed_;  // those of them that ran in part in the first half
  std::unordered_map<size_t, const Watch*> watch_of_;
  size_t first_sink_ = std::numeric_limits<size_t>::max();
};

}  // namespace finegrad
