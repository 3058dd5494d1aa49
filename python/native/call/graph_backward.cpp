// A backward pass of PyTorch's through a part of the tape: in one sweep, or level by level.
#include <nanobind/stl/vector.h>

#include <unordered_set>

#include "finegrad/autograd/sweep.h"
#include "finegrad/ops/create.h"
#include "finegrad/ops/elementwise.h"
#include "native/call/device_sweeps.h"
#include "native/call/graph_part.h"
#include "native/call/placement.h"

namespace finegrad::python {
namespace {

using Tensors = std::vector<Tensor>;

// Whether `test` holds for a node behind `outputs` that is not a leaf.
template <class F>
bool any_node(std::span<const Tensor> outputs, const F& test) {
  std::vector<Node*> pending;
  std::unordered_set<Node*> seen;
  for (const Tensor& output : outputs) pending.push_back(output.root().node.get());
  while (!pending.empty()) {
    Node* node = pending.back();
    pending.pop_back();
    if (node == nullptr || node->is_leaf()) continue;
    if (test(*node)) return true;
    if (node->refs > 1 && !seen.insert(node).second) continue;
    for (const Edge& edge : node->edges()) pending.push_back(edge.node.get());
  }
  return false;
}

bool saves_values(Node& node) { return node.saved_count > 0 || node.payload() != nullptr; }

// Undefined if finegrad cannot hold it.
Tensor seed_value(Call& call, nb::handle seed) {
  if (modes.grad_enabled) {
    const NativeTensor* object = call.import(seed.ptr());
    return object == nullptr ? Tensor() : object->value;
  }
  const Quiet quiet;
  const std::optional<Memory> memory = memory_of(seed.ptr());
  if (!memory) return borrow_gradient(seed);
  return borrow(memory->data, memory->layout, memory->dtype,
                std::make_unique<Loan>(nb::borrow(seed)));
}

// The outputs that were given a gradient, and those gradients.
struct Seeds {
  std::vector<size_t> positions;
  Tensors values;

  // False if finegrad cannot hold one.
  bool take(Call& call, const nb::tuple& given, size_t first_output) {
    for (size_t i = 0; i < given.size(); ++i) {
      if (given[i].is_none()) continue;
      positions.push_back(first_output + i);
      if (!values.emplace_back(seed_value(call, given[i])).defined()) return false;
    }
    return true;
  }
};

Tensors outputs_at(const GraphPart& part, std::span<const size_t> positions) {
  Tensors outputs;
  for (const size_t i : positions) {
    if (outputs.emplace_back(part.outputs[i]).defined()) continue;
    fail("Trying to backward through the graph a second time, after its saved values were freed. ",
         "Specify retain_graph=True in the earlier call of backward() or autograd.grad().");
  }
  return outputs;
}

Watches changed_watches(const GraphPart& part) {
  const Quiet quiet;
  Watches changed;
  for (const Watch& watch : *part.watches) {
    if (watch.storage->readers != nullptr && version_of(watch.alias) != watch.version)
      changed.push_back(watch);
  }
  return changed;
}

void require_unread(const Watches& changed, std::span<const Tensor> outputs) {
  for (const Watch& watch : changed) {
    const auto reads_it = [&](Node& node) {
      return std::ranges::any_of(
          node.saved(), [&](const Saved& saved) { return saved.storage == watch.storage; });
    };
    if (!any_node(outputs, reads_it)) continue;
    const Quiet quiet;
    fail("one of the variables needed for gradient computation has been modified by an inplace ",
         "operation: a tensor of shape ", nb::repr(nb::getattr(watch.alias, "shape")).c_str(),
         " that a finegrad.jit function used or returned is at version ", version_of(watch.alias),
         "; expected version ", watch.version, " instead. Change a clone of it.");
  }
}

// The outputs of a replay hide how they depend on each other, so they move to the rebuilt tape.
void unfold(GraphPart& part, const Watches& changed) {
  if (part.device) fetch_for_sweep(part.outputs);
  Tensors live;
  for (const Tensor& output : part.outputs) {
    if (!output.defined()) continue;
    if (as_folded(*live.emplace_back(output).root().node) == nullptr) return;
  }
  const auto hub_of = [](const Tensor& output) { return output.root().node->edges()[0].node; };
  if (live.empty() || std::ranges::count(live, hub_of(live[0]), hub_of) < std::ssize(live)) return;
  const Ref<Node> hub = hub_of(live[0]);
  if (hub->released) return;
  require_unread(changed, live);
  const std::vector<Ref<Node>> nodes = as_folded(*live[0].root().node)->unfold(*hub);
  const auto move = [&](Tensor& x) {
    if (!x.defined() || as_folded(*x.root().node) == nullptr || hub_of(x) != hub) return;
    const Root& root = x.root();
    x = Tensor(Root::make(root.storage, nodes[as_folded(*root.node)->position], root.origin),
               x.layout(), x.offset(), x.lineage());
  };
  for (Tensor& output : part.outputs) move(output);
  for (Remembered& result : part.results) move(result.value);
}

// For `Inheritance::parent`.
nb::object as_parent(const GraphPart& part, nb::handle first_node) {
  if (!modes.grad_enabled) return {};
  Tensors live = part.outputs;
  std::erase_if(live, [](const Tensor& output) { return !output.defined(); });
  const bool runs_users_code =
      any_node(live, [](const Node& node) { return node.extras != nullptr; });
  return runs_users_code ? nb::object(nb::weakref(first_node)) : nb::object();
}

// Readies the running call for a sweep of `part`.
GradOptions begin(GraphPart& part, const nb::object& parent, bool keep) {
  State& state = *nearest_call();
  state.origin = Origin::Shared;
  if (modes.grad_enabled) {
    part.exclusive = false;
    state.inherited = {part.watches, part.results, parent};
  }
  return {keep || !part.exclusive, modes.grad_enabled};
}

// PyTorch says that it wants a leaf's gradient only by an exception, which costs more than most
// gradients do. Those with a graph of their own are worth it.
std::vector<size_t> leaves_asked(const GraphPart& part, nb::handle first_node) {
  const bool all = pytorch.runs_every_node().is(Py_True);
  std::vector<size_t> asked;
  for (size_t i = 0; i < part.leaves.size(); ++i) {
    const bool is_cheap_to_ask = modes.grad_enabled || source_of(part.leaves[i].get())->snapshot;
    if (all || part.leaves.size() == 1 || !is_cheap_to_ask ||
        pytorch.engine.attr(FINEGRAD_NAME("will_use"))(first_node, i).is(Py_True)) {
      asked.push_back(i);
    }
  }
  return asked;
}

// A tuple of `size`, with each gradient at its place and None elsewhere.
nb::object spread(Tensors gradients, std::span<const size_t> places, size_t size,
                  bool is_new_on_device = false) {
  nb::list results;
  for (size_t i = 0; i < size; ++i) results.append(nb::none());
  for (size_t i = 0; i < places.size(); ++i) {
    Tensor& gradient = gradients[i];
    if (!gradient.defined()) continue;
    // PyTorch adds to a gradient in place, so each gets memory that nothing else can reach.
    const bool is_own = is_exclusive(gradient.root()) || is_new_on_device;
    if (modes.grad_enabled || !is_own) gradient = clone(gradient);
    results[places[i]] = modes.grad_enabled ? wrapped(gradient) : export_result(gradient);
  }
  return nb::tuple(results);
}

// A call that has a device gives every gradient there.
nb::object with_host_inputs(const GraphPart& part, nb::object gradients) {
  if (part.host_inputs.empty()) return gradients;
  const Quiet quiet;
  nb::list placed(gradients);
  for (const size_t i : part.host_inputs) {
    if (!placed[i].is_none()) placed[i] = placed[i].attr("cpu")();
  }
  return nb::tuple(placed);
}

void release(GraphPart& part, std::span<const size_t> spent) {
  std::unordered_set<const Node*> nodes;
  for (const size_t i : spent) nodes.insert(part.outputs[i].root().node.get());
  for (Remembered& result : part.results) {
    if (result.value.defined() && nodes.contains(result.value.root().node.get()))
      result.value = Tensor();
  }
  for (const size_t i : spent) part.outputs[i] = Tensor();
  const bool is_all = std::ranges::none_of(part.outputs, &Tensor::defined);
  for (size_t i = 0; is_all && i < part.results.size(); ++i) part.results[i].value = Tensor();
  std::erase_if(*part.watches,
                [](const Watch& watch) { return watch.storage->readers == nullptr; });
  // A spent node may be kept for long, as the history of a logged loss.
  for (const Ref<Node>& leaf : part.leaves) {
    if (is_all && leaf->refs == 1) source_of(leaf.get())->snapshot.reset();
  }
}

bool keeps_graph(bool again) { return again || pytorch.keeps_graph().is(Py_True); }

// `asked` has the identities of the tensors that the pass was given as inputs; None stands for any.
bool is_watched_by(nb::handle watcher, nb::handle asked) {
  const nb::object real = watcher();
  if (PyDict_Check(real.ptr())) return PyDict_GET_SIZE(real.ptr()) > 0;
  if (real.is_none()) return asked.is_none();
  return asked.is_none() || is_true(real.attr(FINEGRAD_NAME("retains_grad"))) ||
         PySet_Contains(asked.ptr(), own(PyLong_FromVoidPtr(real.ptr())).ptr()) == 1;
}

// The results below `level` whose gradient someone may see.
std::vector<size_t> watched(const GraphPart& part, size_t level, nb::handle asked) {
  const Quiet quiet;
  std::vector<size_t> found;
  for (size_t i = 0; i < part.first_result[level]; ++i) {
    const Remembered& result = part.results[i];
    const auto sees = [&](const nb::object& watcher) { return is_watched_by(watcher, asked); };
    if (!result.value.defined() || std::ranges::none_of(result.watchers, sees)) continue;
    if (!result.is_exact) {
      fail("grad: expected a tensor whose own gradient is kept apart, got an argument that a ",
           "finegrad.jit function wrote to and that overlaps another; pass a clone of it");
    }
    found.push_back(i);
  }
  return found;
}

int64_t current_pass() { return nb::cast<int64_t>(pytorch.engine.attr("current_pass")()); }

// The part that gave this one, if the running pass is yet to sweep that in one go.
GraphPart* waiting_parent(const GraphPart& part) {
  const nb::object node = part.parent ? part.parent() : nb::none();
  if (node.is_none() || !is_true(pytorch.engine.attr("will_run")(node))) return nullptr;
  auto& parent = nb::cast<GraphPart&>(nb::getattr(node, "graph"));
  const nb::object asked = pytorch.engine.attr("inputs_of_pass")();
  const bool waits = parent.last_pass != current_pass() &&
                     watched(parent, parent.first_result.size() - 1, asked).empty();
  return waits ? &parent : nullptr;
}

void append(GraphPart::Start& start, const GraphPart::Start& more) {
  start.outputs.insert(start.outputs.end(), more.outputs.begin(), more.outputs.end());
  start.seeds.insert(start.seeds.end(), more.seeds.begin(), more.seeds.end());
}

// Adds to `start` what was left to this part, and takes from `asked` what it leaves to its parent.
void share_sweep(GraphPart& part, GraphPart::Start& start, std::vector<size_t>& asked) {
  if (part.exclusive) return;
  part.last_pass = current_pass();
  if (const auto left = part.deferred.extract(part.last_pass)) append(start, left.mapped());
  GraphPart* parent = waiting_parent(part);
  if (parent == nullptr) return;
  append(parent->deferred[part.last_pass], start);
  std::unordered_set<const Node*> shared;
  for (const Ref<Node>& leaf : parent->leaves) shared.insert(leaf.get());
  std::erase_if(asked, [&](size_t i) { return shared.contains(part.leaves[i].get()); });
}

// A gradient for each tensor among the first node's inputs. None if finegrad cannot hold a seed.
nb::object sweep_all(GraphPart& part, nb::handle first_node, const nb::tuple& given, bool again,
                     bool is_row) {
  Call call;
  resume_on(part.device);
  Seeds seeds;
  if (!seeds.take(call, given, 0)) return nb::none();
  const Watches changed = changed_watches(part);
  if (modes.grad_enabled && !seeds.positions.empty()) unfold(part, changed);
  GraphPart::Start start{outputs_at(part, seeds.positions), std::move(seeds.values)};
  require_unread(changed, start.outputs);
  const bool keep = keeps_graph(again);
  const bool spent = !keep && any_node(start.outputs, saves_values);
  const GradOptions options = begin(part, as_parent(part, first_node), keep);
  std::vector<size_t> asked = leaves_asked(part, first_node);
  if (!is_row) share_sweep(part, start, asked);
  std::vector<Ref<Node>> leaves;
  for (const size_t i : asked) leaves.push_back(part.leaves[i]);
  std::optional<Tensors> on_device;
  if (part.device && !start.outputs.empty())
    on_device = differentiate_on_device(start.outputs, leaves, start.seeds);
  Tensors gradients = on_device.value_or(Tensors(leaves.size()));
  if (!on_device && !start.outputs.empty())
    gradients = leaf_gradients(start.outputs, leaves, start.seeds, options);
  start = {};
  leaves.clear();
  if (spent) release(part, seeds.positions);
  const size_t size = part.leaf_inputs() + part.earlier_count();
  return with_host_inputs(
      part, call.finish(spread(std::move(gradients), asked, size, on_device.has_value())));
}

// One sweep that stops at each level, from the first that the pass reaches.
class StagedPass {
 public:
  StagedPass(nb::object graph, nb::object first_node, bool reaches_it, std::vector<size_t> watched)
      : graph_(std::move(graph)),
        first_node_(std::move(first_node)),
        reaches_first_(reaches_it),
        part_(nb::cast<GraphPart&>(graph_)),
        watched_(std::move(watched)) {}

  // A gradient for each result of the level below, or as `sweep_all` for the lowest.
  nb::object run(size_t level, const nb::tuple& given, bool again) {
    Call call;
    resume_on(part_.device);
    Seeds seeds;
    if (!seeds.take(call, given, part_.first_output[level])) return nb::none();
    if (part_.device) fetch_for_sweep({}, seeds.values);
    const bool keep = keeps_graph(again);
    if (!sweep_) {
      unfold(part_, changed_ = changed_watches(part_));
      parent_ = as_parent(part_, first_node_);
    }
    const GradOptions options = begin(part_, parent_, keep);
    if (!sweep_) start(level, options);
    require_unread(changed_, outputs_at(part_, seeds.positions));
    for (size_t i = 0; i < seeds.values.size(); ++i)
      sweep_->seed(seeds.positions[i], seeds.values[i]);
    seeded_.insert(seeded_.end(), seeds.positions.begin(), seeds.positions.end());
    sweep_->run_down_to(static_cast<int32_t>(level));
    nb::object gradients = withdraw_below(level);
    if (level == 0) {
      sweep_.reset();
      asked_.clear();
      if (!keep && any_node(outputs_at(part_, seeded_), saves_values)) release(part_, seeded_);
    }
    gradients = call.finish(std::move(gradients));
    return level == 0 ? with_host_inputs(part_, std::move(gradients)) : gradients;
  }

 private:
  // It asks for the leaves, then for the watched results from the last to the first.
  void start(size_t level, const GradOptions& options) {
    if (reaches_first_) leaves_ = leaves_asked(part_, first_node_);
    part_.history.reset();
    for (const size_t i : leaves_) asked_.push_back({part_.leaves[i], part_.leaves[i]->layout});
    Tensors values;
    size_t first_sink = asked_.size();
    for (auto i = watched_.rbegin(); i != watched_.rend(); ++i) {
      asked_.push_back(values.emplace_back(part_.results[*i].value).edge());
      if (*i >= part_.earlier_count()) first_sink = asked_.size();
    }
    const size_t count = part_.first_output[level + 1];
    require_certain_gradient({part_.outputs.data(), count}, values);
    sweep_ = std::make_unique<Sweep>(std::span(part_.outputs.data(), count), asked_, options);
    sweep_->stage({part_.levels.data(), count}, first_sink);
  }

  nb::object withdraw_below(size_t level) {
    Tensors gradients;
    std::vector<size_t> places;
    const size_t first = level == 0 ? 0 : part_.first_result[level - 1];
    const size_t lead = level == 0 ? part_.leaf_inputs() : 0;
    for (size_t i = 0; level == 0 && i < leaves_.size(); ++i) {
      gradients.push_back(sweep_->withdraw(i));
      places.push_back(leaves_[i]);
    }
    for (; !watched_.empty() && watched_.back() >= first; watched_.pop_back()) {
      gradients.push_back(sweep_->withdraw(asked_.size() - watched_.size()));
      places.push_back(lead + watched_.back() - first);
    }
    return spread(std::move(gradients), places, lead + part_.first_result[level] - first);
  }

  nb::object graph_, first_node_, parent_;
  bool reaches_first_;
  GraphPart& part_;
  std::vector<size_t> watched_;  // the results that are yet to get their gradient
  std::vector<size_t> leaves_;
  std::vector<size_t> seeded_;
  std::vector<Edge> asked_;
  Watches changed_;
  std::unique_ptr<Sweep> sweep_;
};

}  // namespace

void bind_graph_backward(nb::module_& module, nb::class_<GraphPart>& part) {
  nb::class_<StagedPass>(module, "StagedPass").def("run", &StagedPass::run);
  part.def("sweep", sweep_all)
      .def("watched", watched, nb::arg("level"), nb::arg("asked").none())
      .def("staged_pass", [](nb::handle self, nb::handle first_node, bool reaches_it,
                             std::vector<size_t> results) {
        return new StagedPass(nb::borrow(self), nb::borrow(first_node), reaches_it,
                              std::move(results));
      });
}

}  // namespace finegrad::python
