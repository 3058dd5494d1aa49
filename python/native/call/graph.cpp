#include "native/call/graph.h"

#include <unordered_set>

#include "finegrad/ops/create.h"
#include "finegrad/ops/elementwise.h"
#include "native/call/state.h"

namespace finegrad::python {
namespace {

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
Tensor borrow_seed(nb::handle seed) {
  const std::optional<Memory> memory = memory_of(seed.ptr());
  if (!memory) return {};
  return borrow(memory->data, memory->layout, memory->dtype,
                std::make_unique<Loan>(nb::borrow(seed)));
}

// PyTorch adds to a gradient in place, so each gets memory that nothing else can reach.
void make_unique_owners(std::vector<Tensor>& gradients) {
  for (Tensor& gradient : gradients) {
    if (!gradient.defined()) continue;
    const Storage& storage = gradient.storage();
    if (storage.lent || storage.refs > 1 || gradient.root().refs > 1) gradient = clone(gradient);
  }
}

class Graph {
 public:
  Graph(std::vector<Tensor> outputs, std::vector<Ref<Node>> leaves,
        std::shared_ptr<Watches> watches, Origin origin)
      : outputs_(std::move(outputs)),
        leaves_(std::move(leaves)),
        watches_(std::move(watches)),
        exclusive_(origin == Origin::Exclusive),
        is_replay_(origin == Origin::Replay) {}

  const std::vector<Tensor>& outputs() const { return outputs_; }

  nb::tuple forward() {
    nb::list exported;
    for (const Tensor& output : outputs_) exported.append(export_tensor(output));
    for (size_t i = 0; outputs_.size() > 1 && i < outputs_.size(); ++i)
      exported_.emplace_back(nb::object(exported[i]));
    return nb::tuple(exported);
  }

  // One gradient for each input of the node. None if finegrad cannot hold a seed.
  nb::object backward(nb::handle node, const nb::tuple& seeds, bool again) {
    Call call;
    State& state = *nearest_call();
    state.origin = Origin::Shared;
    const bool create_graph = modes.grad_enabled;
    std::vector<Tensor> outputs;
    std::vector<Tensor> values;
    for (size_t i = 0; i < outputs_.size(); ++i) {
      if (seeds[i].is_none()) continue;
      outputs.push_back(output(i));
      values.push_back(seed_value(call, seeds[i], create_graph));
      if (!values.back().defined()) return nb::none();
    }
    check_versions(outputs);
    warn_of_partial_gradients(outputs);
    if (create_graph) {
      exclusive_ = false;
      state.inherited = watches_;
    }
    const bool keep = again || pytorch.keeps_graph().is(Py_True);
    const bool spent = !keep && any_node(outputs, saves_values);
    const std::vector<size_t> asked = asked_for(node, create_graph);
    std::vector<Ref<Node>> leaves;
    for (const size_t i : asked) leaves.push_back(leaves_[i]);
    std::vector<Tensor> gradients(leaves.size());
    if (!outputs.empty()) {
      gradients = leaf_gradients(outputs, leaves, values, {keep || !exclusive_, create_graph});
    }
    outputs.clear();
    values.clear();
    if (spent) release(seeds);
    return call.finish(spread(std::move(gradients), asked, create_graph));
  }

 private:
  const Tensor& output(size_t i) const {
    if (outputs_[i].defined()) return outputs_[i];
    fail("Trying to backward through the graph a second time, after its saved values were freed. ",
         "Specify retain_graph=True in the earlier call of backward() or autograd.grad().");
  }

  static Tensor seed_value(Call& call, nb::handle seed, bool create_graph) {
    if (!create_graph) {
      const Quiet quiet;
      return borrow_seed(seed);
    }
    const NativeTensor* object = call.import(seed.ptr());
    return object == nullptr ? Tensor() : object->value;
  }

  void check_versions(std::span<const Tensor> outputs) const {
    const Quiet quiet;
    for (const Watch& watch : *watches_) {
      if (watch.storage->readers == nullptr) continue;
      const int64_t version = version_of(watch.alias);
      const auto reads_it = [&](Node& node) {
        return std::ranges::any_of(
            node.saved(), [&](const Saved& saved) { return saved.storage == watch.storage; });
      };
      if (version == watch.version || !any_node(outputs, reads_it)) continue;
      fail("one of the variables needed for gradient computation has been modified by an inplace ",
           "operation: a tensor of shape ", nb::repr(nb::getattr(watch.alias, "shape")).c_str(),
           " that a finegrad.jit function used or returned is at version ", version,
           "; expected version ", watch.version, " instead. Change a clone of it.");
    }
  }

  // PyTorch takes the outputs for siblings, so it shows the hooks of one no gradient that comes
  // through another.
  void warn_of_partial_gradients(std::span<const Tensor> seeded) const {
    const Quiet quiet;
    for (size_t i = 0; i < exported_.size(); ++i) {
      const nb::object real = exported_[i]();
      if (real.is_none() || !outputs_[i].defined()) continue;
      if (!is_true(real.attr(FINEGRAD_NAME("retains_grad"))) &&
          !is_true(real.attr(FINEGRAD_NAME("_backward_hooks"))))
        continue;
      const Node* watched = outputs_[i].root().node.get();
      std::vector<Tensor> others(seeded.begin(), seeded.end());
      std::erase_if(others,
                    [&](const Tensor& other) { return other.root().node.get() == watched; });
      // The outputs of a replay hide how they depend on each other.
      if (others.empty() ||
          (!is_replay_ && !any_node(others, [&](Node& node) { return &node == watched; })))
        continue;
      pytorch.module.attr("warn_of_partial_gradient")();
    }
  }

  // PyTorch says that it wants a leaf's gradient only by an exception, which costs more than most
  // gradients do. Those with a graph of their own are worth it.
  std::vector<size_t> asked_for(nb::handle node, bool create_graph) const {
    const bool all = pytorch.runs_every_node().is(Py_True);
    std::vector<size_t> asked;
    for (size_t i = 0; i < leaves_.size(); ++i) {
      const bool is_cheap_to_ask = create_graph || source_of(leaves_[i].get())->snapshot;
      if (all || leaves_.size() == 1 || !is_cheap_to_ask ||
          pytorch.module.attr(FINEGRAD_NAME("will_use"))(node, i).is(Py_True)) {
        asked.push_back(i);
      }
    }
    return asked;
  }

  // The node's inputs are this graph, then a tensor for each leaf or one that stands in for none.
  nb::object spread(std::vector<Tensor> gradients, std::span<const size_t> asked,
                    bool create_graph) const {
    if (!create_graph) make_unique_owners(gradients);
    nb::list results;
    for (size_t i = 0; i <= std::max<size_t>(leaves_.size(), 1); ++i) results.append(nb::none());
    for (size_t i = 0; i < asked.size(); ++i) {
      if (!gradients[i].defined()) continue;
      // Two gradients may be one tensor, and a copy keeps its history.
      results[asked[i] + 1] =
          create_graph ? wrapped(clone(gradients[i])) : export_tensor(gradients[i]);
    }
    return nb::tuple(results);
  }

  void release(const nb::tuple& seeds) {
    for (size_t i = 0; i < outputs_.size(); ++i) {
      if (!seeds[i].is_none()) outputs_[i] = Tensor();
    }
    std::erase_if(*watches_, [](const Watch& watch) { return watch.storage->readers == nullptr; });
    if (std::ranges::any_of(outputs_, &Tensor::defined)) return;
    // A spent node may be kept for long, as the history of a logged loss.
    for (const Ref<Node>& leaf : leaves_) {
      if (leaf->refs == 1) source_of(leaf.get())->snapshot.reset();
    }
  }

  std::vector<Tensor> outputs_;    // undefined once a backward pass has spent them
  std::vector<Ref<Node>> leaves_;  // each has a `Source`
  std::shared_ptr<Watches> watches_;
  std::vector<nb::weakref> exported_;  // if there are several outputs
  bool exclusive_;
  bool is_replay_;
};

}  // namespace

std::vector<nb::object> attach(std::span<const Tensor> outputs,
                               const std::shared_ptr<Watches>& watches, Origin origin) {
  std::vector<nb::object> results(outputs.size());
  for (Component& component : components(outputs)) {
    std::erase_if(component.leaves,
                  [](const Ref<Node>& leaf) { return source_of(leaf.get()) == nullptr; });
    std::vector<PyObject*> inputs = {nullptr};
    for (const Ref<Node>& leaf : component.leaves) {
      inputs.push_back(source_of(leaf.get())->input().ptr());
    }
    if (component.leaves.empty()) inputs.push_back(nb::getattr(pytorch.module, "ANCHOR").ptr());
    std::vector<Tensor> values;
    for (const size_t i : component.outputs) values.push_back(outputs[i]);
    const nb::object graph =
        nb::cast(Graph(std::move(values), std::move(component.leaves), watches, origin));
    inputs[0] = graph.ptr();
    const nb::object attached = call_with(pytorch.attach, {inputs.data(), inputs.size(), nullptr});
    for (size_t i = 0; i < component.outputs.size(); ++i) {
      results[component.outputs[i]] = attached[i];
    }
  }
  return results;
}

const std::vector<Tensor>& outputs_of(nb::handle node) {
  return nb::cast<const Graph&>(node.attr("graph")).outputs();
}

void bind_graph(nb::module_& module) {
  const nb::class_<Past> past(module, "Past");
  nb::class_<Graph>(module, "Graph")
      .def("forward", &Graph::forward)
      .def("backward", &Graph::backward);
}

}  // namespace finegrad::python
