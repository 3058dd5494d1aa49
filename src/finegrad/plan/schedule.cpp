// Tasks with one signature can be the lanes of one step. Signatures are taken in the order of their
// strongly connected components, so one that is in no cycle is a single step. Within a cycle, the
// ready tasks of least mean depth go first, which lets the others gather more lanes.
#include <queue>

#include "finegrad/plan/dependences.h"
#include "finegrad/plan/stages.h"
#include "finegrad/plan/windows.h"

namespace finegrad::plan {
namespace {

// Everything but offsets and which values they are: those are lane data.
class Signatures {
 public:
  Signatures(const Graph& graph, bool for_cache) : graph_(graph), for_cache_(for_cache) {}

  size_t count() const { return examples_.size(); }

  Id of(Id at) {
    const Task& task = graph_.tasks[at];
    const auto fresh = static_cast<Id>(examples_.size());
    Id id = fresh;
    if (!for_cache_ || task.write != Write::Store || task.outputs == 0 ||
        graph_.pattern(graph_.all(task)[0].data).numel() <= kLargestLane) {
      uint64_t hash = hash_of(task.site, task.detail, task.write);
      for (const Operand& operand : graph_.all(task)) {
        hash = hash_of(hash, operand.data.pattern, graph_.values[operand.data.value].location.base);
      }
      id = ids_.intern(hash, fresh,
                       [&](Id other) { return alike(task, graph_.tasks[examples_[other]]); });
    }
    if (id == fresh) examples_.push_back(at);
    return id;
  }

 private:
  bool alike(const Place& a, const Place& b) const {
    if (a.pattern != b.pattern) return false;
    if (a.value == b.value) return true;
    const Value& x = graph_.values[a.value];
    const Value& y = graph_.values[b.value];
    return x.dtype == y.dtype && x.location.base == y.location.base &&
           (x.location.base == kArena || x.location.pitch == y.location.pitch);
  }

  bool alike(const Task& a, const Task& b) const {
    return a.kind == b.kind && a.site == b.site && a.detail == b.detail && a.write == b.write &&
           a.outputs == b.outputs &&
           std::ranges::equal(graph_.all(a), graph_.all(b),
                              [&](const Operand& x, const Operand& y) {
                                return alike(x.data, y.data) && alike(x.shift, y.shift);
                              });
  }

  const Graph& graph_;
  bool for_cache_;
  IdTable ids_;
  std::vector<Id> examples_;
};

class Scheduler {
 public:
  Scheduler(const Graph& graph, Dependences order, bool for_cache)
      : graph_(graph),
        for_cache_(for_cache),
        tasks_(static_cast<Id>(graph.tasks.size())),
        depth_(std::move(order.depth)),
        waiting_(depth_.size()) {
    Signatures signatures(graph, for_cache);
    signature_.reserve(tasks_);
    for (Id task = 0; task < tasks_; ++task) signature_.push_back(signatures.of(task));
    groups_.resize(signatures.count());

    // Only tasks of one signature can share a step, so other weak arcs are strict.
    std::vector<Arc> within;
    for (const Arc& arc : order.weak) {
      (signature_[arc.from] == signature_[arc.to] ? within : order.strict).push_back(arc);
    }
    for (const Arc& arc : order.strict) ++waiting_[arc.to];
    for (const Arc& arc : within) ++waiting_[arc.to];
    strict_ = Digraph(depth_.size(), order.strict);
    weak_ = Digraph(tasks_, within);

    const auto vertex = [&](Id of) {
      return of < tasks_ ? signature_[of] : of - tasks_ + static_cast<Id>(groups_.size());
    };
    for (Arc& arc : order.strict) arc = {vertex(arc.to), vertex(arc.from)};
    component_ = Digraph(groups_.size() + depth_.size() - tasks_, order.strict).components();
  }

  Schedule run(bool reverse) {
    // Each task also waits for its window.
    for (Id task = 0; task < tasks_; ++task) ++waiting_[task];
    Schedule steps;
    Id task = 0;
    for (const Id end : for_cache_ ? find_windows(graph_) : std::vector{tasks_}) {
      for (; task < end; ++task) {
        if (--waiting_[task] == 0) make_ready(task);
      }
      take_all_ready(reverse, steps);
    }
    return steps;
  }

 private:
  struct Group {
    std::vector<Id> ready;
    int64_t total_depth = 0;
    Id stamp = 0;  // tells its latest entry in the queue from older ones
    bool changed = false;
  };
  struct Entry {
    Id component;
    double mean_depth;
    Id signature, stamp;

    bool operator<(const Entry& other) const {
      return std::tie(component, mean_depth, signature) >
             std::tie(other.component, other.mean_depth, other.signature);
    }
  };

  void take_all_ready(bool reverse, Schedule& steps) {
    for (announce(); !queue_.empty(); announce()) {
      const Entry entry = queue_.top();
      queue_.pop();
      Group& group = groups_[entry.signature];
      if (entry.stamp != group.stamp) continue;
      Batch& batch = steps.emplace_back(take(group));
      std::ranges::sort(batch.lanes);
      for (const Id task : batch.lanes) finish(task);
      if (reverse && sums_numbers(batch)) batch.ordered = true;
      if (reverse && !batch.ordered) std::ranges::reverse(batch.lanes);
    }
  }

  // Single numbers cost little to add in the sweep's own order, and then round as PyTorch's do.
  // That is moot if no two meet, and those that all go to one total are added as vectors.
  bool sums_numbers(const Batch& batch) const {
    const Task& task = graph_.tasks[batch.lanes[0]];
    if (task.kind != Kind::Map || task.write != Write::Sum) return false;
    const Operand& out = graph_.all(task)[0];
    const auto goes_elsewhere = [&](Id lane) { return graph_.all(graph_.tasks[lane])[0] != out; };
    return graph_.pattern(out.data).numel() == 1 &&
           std::ranges::any_of(batch.lanes, goes_elsewhere) && sums_may_meet(graph_, batch);
  }

  void make_ready(Id task) {
    Group& group = groups_[signature_[task]];
    group.ready.push_back(task);
    group.total_depth += depth_[task];
    if (!std::exchange(group.changed, true)) changed_.push_back(signature_[task]);
  }

  void announce() {
    for (const Id signature : changed_) {
      Group& group = groups_[signature];
      group.changed = false;
      const double mean =
          static_cast<double>(group.total_depth) / static_cast<double>(group.ready.size());
      queue_.push({component_[signature], mean, signature, ++group.stamp});
    }
    changed_.clear();
  }

  Batch take(Group& group) {
    Batch batch{std::exchange(group.ready, {})};
    group.total_depth = 0;
    for (size_t lane = 0; lane < batch.lanes.size(); ++lane) {
      for (const Id next : weak_.after(batch.lanes[lane])) {
        if (--waiting_[next] != 0) continue;
        batch.lanes.push_back(next);
        batch.ordered = true;
      }
    }
    return batch;
  }

  void finish(Id task) {
    for (finished_.push_back(task); !finished_.empty();) {
      const Id vertex = finished_.back();
      finished_.pop_back();
      for (const Id next : strict_.after(vertex)) {
        if (--waiting_[next] != 0) continue;
        if (next < tasks_) {
          make_ready(next);
        } else {
          finished_.push_back(next);
        }
      }
    }
  }

  const Graph& graph_;
  bool for_cache_;
  Id tasks_;
  std::vector<Id> depth_, waiting_, signature_, component_, changed_, finished_;
  Digraph strict_{0, {}}, weak_{0, {}};
  std::vector<Group> groups_;
  std::priority_queue<Entry> queue_;
};

}  // namespace

bool sums_may_meet(const Graph& graph, const Batch& batch) {
  if (batch.lanes.size() == 1) return false;
  const Operand& first = graph.outputs_of(graph.tasks[batch.lanes[0]])[0];
  const Pattern& pattern = graph.pattern(first.data);
  std::vector<std::pair<Id, int64_t>> starts;
  for (const Id lane : batch.lanes) {
    const Place& place = graph.outputs_of(graph.tasks[lane])[0].data;
    starts.emplace_back(place.value, place.offset);
  }
  std::ranges::sort(starts);
  const auto collide = [&](const auto& a, const auto& b) {
    return a.first == b.first && (first.shifted() || b.second - a.second < pattern.extent);
  };
  return std::ranges::adjacent_find(starts, collide) != starts.end();
}

Schedule schedule(const Graph& graph, bool batch, bool reverse, bool for_cache) {
  if (batch) return Scheduler(graph, find_dependences(graph), for_cache).run(reverse);
  Schedule steps(graph.tasks.size());
  for (Id task = 0; task < steps.size(); ++task) steps[task].lanes = {task};
  return steps;
}

}  // namespace finegrad::plan
