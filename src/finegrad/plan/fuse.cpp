// A task joins the group that holds all of its readers, if they read it element for element. Groups
// form before batching, so that the scheduler moves a whole expression as one.
#include "finegrad/plan/digraph.h"
#include "finegrad/plan/stages.h"

namespace finegrad::plan {
namespace {

constexpr Id kLargestGroup = 48;
constexpr Id kSeveral = kNoId - 1;
// From this many elements on, a second pass over an operand costs more than anything else.
constexpr int64_t kLargePass = 65536;
// From this many on, lifting a task out of a recurrence saves less than storing its results costs.
constexpr int64_t kWideTask = 64;

bool is_elementwise(const Task& task) {
  return task.kind != Kind::Product && task.kind != Kind::Call;
}

// For each task, the loop-carried cycle that its line is part of, or kNoId. Work outside a cycle
// must not be fused into it: by itself, it runs once for all turns of the loop.
std::vector<Id> find_recurrences(const Graph& graph) {
  IdTable ids;
  std::vector<uint64_t> lines;
  std::vector<Id> line_of;
  line_of.reserve(graph.tasks.size());
  for (const Task& task : graph.tasks) {
    const uint64_t line = hash_of(task.site, task.kind, task.op, task.write);
    line_of.push_back(ids.intern_in(lines, line, line));
  }
  auto vertices = static_cast<Id>(lines.size());
  std::vector<Id> source(graph.values.size(), kNoId);  // a line, or a cell's own vertex
  std::vector<Arc> arcs;
  std::vector<bool> loops(lines.size());
  for (size_t at = 0; at < graph.tasks.size(); ++at) {
    const Id line = line_of[at];
    graph.for_each_read(graph.tasks[at], [&](const Place& place) {
      const Id from = source[place.value];
      if (from == line) loops[line] = true;
      if (from != kNoId) arcs.push_back({from, line});
    });
    for (const Operand& out : graph.outputs_of(graph.tasks[at])) {
      Id& from = source[out.data.value];
      if (!graph.values[out.data.value].cell) {
        from = line;
        continue;
      }
      if (from == kNoId) from = vertices++;
      arcs.push_back({line, from});
    }
  }
  const std::vector<Id> component = Digraph(vertices, arcs).components();
  std::vector<Id> members(vertices);
  for (const Id each : component) ++members[each];
  for (Id& line : line_of)
    line = loops[line] || members[component[line]] > 1 ? component[line] : kNoId;
  return line_of;
}

class Fuser {
 public:
  Fuser(Graph& graph, bool merge)
      : graph_(graph), merge_(merge), root_(graph.tasks.size()), next_(graph.tasks.size(), kNoId) {}

  void group() {
    for (Id at = 0; at < root_.size(); ++at) root_[at] = at;
    if (!merge_) return;
    recurrence_ = find_recurrences(graph_);
    readers_.assign(graph_.values.size(), {});
    next_write_.assign(graph_.values.size(), kNoId);
    for (Id at = static_cast<Id>(root_.size()); at-- > 0;) {
      const Task& task = graph_.tasks[at];
      if (const Id root = group_for(at); root != kNoId) {
        root_[at] = root;
        next_[at] = std::exchange(next_[root], at);
      }
      for (const Operand& operand : graph_.all(task)) {
        if (operand.shifted()) readers_[operand.shift.value].group = kSeveral;
      }
      for (const Operand& input : graph_.inputs_of(task)) note_read(at, input);
      for (const Operand& out : graph_.outputs_of(task)) next_write_[out.data.value] = at;
    }
    for (Id at = 1; at < root_.size(); ++at) {
      if (!shares_a_pass(at - 1, at)) continue;
      Id* end = &next_[at - 1];
      while (*end != kNoId) end = &next_[*end];
      *end = at;
      root_[at] = at - 1;
    }
  }

  void rewrite() {
    std::vector<Task> tasks;
    std::vector<Operand> operands;
    term_of_.assign(graph_.values.size(), kNoId);
    for (Id at = 0; at < root_.size(); ++at) {
      if (root_[at] != at) continue;
      Task task = graph_.tasks[at];
      if (is_elementwise(task)) {
        task.detail = build_formula(at);
        task.kind = Kind::Map;
        task.outputs = static_cast<Id>(outputs_.size());
        task.inputs = static_cast<Id>(inputs_.size());
      } else {
        outputs_.assign(graph_.all(task).begin(), graph_.all(task).end());
        inputs_.clear();
      }
      task.first = static_cast<Id>(operands.size());
      operands.insert(operands.end(), outputs_.begin(), outputs_.end());
      operands.insert(operands.end(), inputs_.begin(), inputs_.end());
      tasks.push_back(task);
    }
    graph_.tasks = std::move(tasks);
    graph_.operands = std::move(operands);
  }

 private:
  struct Readers {
    Id group = kNoId;
    Id pattern = kNoId;
  };
  static constexpr Id kTerm = Id{1} << 30;  // marks a term's number until the inputs are counted

  void note_read(Id at, const Operand& input) {
    Readers& readers = readers_[input.data.value];
    const bool alike = readers.group == kNoId ||
                       (readers.group == root_[at] && readers.pattern == input.data.pattern);
    const bool direct =
        is_elementwise(graph_.tasks[at]) && !input.shifted() && input.data.offset == 0;
    readers = {alike && direct ? root_[at] : kSeveral, input.data.pattern};
  }

  Id group_for(Id at) const {
    const Task& task = graph_.tasks[at];
    if (!is_elementwise(task) || task.outputs == 0) return kNoId;
    const Place& out = graph_.outputs_of(task)[0].data;
    const Id root = readers_[out.value].group;
    const Id pattern = readers_[out.value].pattern;
    if (root >= kSeveral || pattern != out.pattern || graph_.values[out.value].cell ||
        (recurrence_[at] != recurrence_[root] && graph_.pattern(out).numel() < kWideTask)) {
      return kNoId;
    }
    // The group runs where its root is, so what the task reads must still be there then.
    bool overwritten = false;
    graph_.for_each_read(
        task, [&](const Place& place) { overwritten |= next_write_[place.value] <= root; });
    // A line that recurs in a group is the next turn of a loop, and starts a group of its own.
    Id size = 0;
    for (Id member = root; member != kNoId && !overwritten; member = next_[member]) {
      const Task& other = graph_.tasks[member];
      if ((other.site == task.site && other.op == task.op) || ++size == kLargestGroup) return kNoId;
    }
    return overwritten ? kNoId : root;
  }

  // Whether a lone task that makes a large result can run in the group just before it, which reads
  // one of the same operands: both gradients of a product then read the incoming one once.
  bool shares_a_pass(Id root, Id at) const {
    const Task& task = graph_.tasks[at];
    const Task& last = graph_.tasks[root];
    if (root_[root] != root || root_[at] != at || next_[at] != kNoId || task.kind != Kind::Map ||
        last.kind != Kind::Map)
      return false;
    const Place& out = graph_.outputs_of(task)[0].data;
    const Place& other = graph_.outputs_of(last)[0].data;
    const Value& value = graph_.values[out.value];
    if (value.size < kLargePass || value.cell || !value.kept ||
        readers_[out.value].group != kNoId ||
        !(graph_.pattern(out).layout->sizes == graph_.pattern(other).layout->sizes)) {
      return false;
    }
    bool waits = false;
    graph_.for_each_read(task, [&](const Place& place) { waits |= place.value == other.value; });
    for (Id member = root; member != kNoId && !waits; member = next_[member]) {
      const std::span<const Operand> inputs = graph_.inputs_of(graph_.tasks[member]);
      if (std::ranges::find_first_of(inputs, graph_.inputs_of(task)) != inputs.end()) return true;
    }
    return false;
  }

  Id argument(const Operand& input) {
    if (const Id term = term_of_[input.data.value]; term != kNoId) return term;
    // Equal constants are a coincidence of one lane. So is the diagonal of `x[i] - x[j]`, and an op
    // by itself gains too little from one read to run apart from the other lanes.
    const Value& value = graph_.values[input.data.value];
    const bool may_share = merge_ && !(value.placed && value.size == 1);
    const auto known = may_share ? std::ranges::find(inputs_, input) : inputs_.end();
    if (known != inputs_.end()) return static_cast<Id>(known - inputs_.begin());
    inputs_.push_back(input);
    return static_cast<Id>(inputs_.size() - 1);
  }

  Id add_term(const Task& task) {
    const std::span<const Operand> inputs = graph_.inputs_of(task);
    const DType from = graph_.values[inputs.back().data.value].dtype;
    const DType to = task.outputs == 0 ? from : graph_.values[graph_.all(task)[0].data.value].dtype;
    Formula::Term term{task.kind, task.op, from, to, task.detail, {kNoId, kNoId, kNoId}};
    for (size_t i = 0; i < inputs.size(); ++i) term.arguments[i] = argument(inputs[i]);
    if (task.kind == Kind::Map && task.op == Op::Copy && from == to) return term.arguments[0];
    formula_.terms.push_back(term);
    return kTerm + static_cast<Id>(formula_.terms.size() - 1);
  }

  Id build_formula(Id root) {
    const Task& last = graph_.tasks[root];
    outputs_.assign(graph_.outputs_of(last).begin(), graph_.outputs_of(last).end());
    inputs_.clear();
    formula_.terms.clear();
    formula_.results.assign(last.outputs, kNoId);
    for (Id member = next_[root]; member != kNoId; member = next_[member]) {
      const Operand& out = graph_.outputs_of(graph_.tasks[member])[0];
      const Id term = term_of_[out.data.value] = add_term(graph_.tasks[member]);
      if (!graph_.values[out.data.value].kept) continue;
      outputs_.push_back(out);
      formula_.results.push_back(term);
    }
    const Id result = add_term(last);
    if (last.outputs != 0) formula_.results[0] = result;

    formula_.inputs = static_cast<Id>(inputs_.size());
    uint64_t hash = formula_.inputs;
    const auto settle = [&](Id& name) {
      if (name != kNoId && name >= kTerm) name += formula_.inputs - kTerm;
      hash = hash_mix(hash, name);
    };
    for (Formula::Term& term : formula_.terms) {
      hash = hash_of(hash, term.op, term.to, term.bound);
      for (Id& name : term.arguments) settle(name);
    }
    for (Id& name : formula_.results) settle(name);
    return formula_ids_.intern_in(graph_.formulas, hash, formula_);
  }

  Graph& graph_;
  bool merge_;
  std::vector<Id> root_;
  std::vector<Id> next_;  // from a root through its members, in recorded order
  std::vector<Id> recurrence_;
  std::vector<Readers> readers_;
  std::vector<Id> next_write_;
  std::vector<Id> term_of_;
  std::vector<Operand> outputs_, inputs_;
  Formula formula_;
  IdTable formula_ids_;
};

}  // namespace

void fuse(Graph& graph, bool merge) {
  Fuser fuser(graph, merge);
  fuser.group();
  fuser.rewrite();
}

}  // namespace finegrad::plan
