#include "finegrad/autograd/sweep.h"

#include "finegrad/ops/create.h"
#include "finegrad/ops/elementwise.h"
#include "finegrad/ops/elementwise_backward.h"
#include "finegrad/ops/views.h"
#include "finegrad/tensor/error.h"
#include "finegrad/tensor/interrupts.h"
#include "finegrad/tensor/observer.h"

namespace finegrad {
namespace {

// Nothing behind the oldest node asked for can lead to one.
uint64_t horizon_of(std::optional<std::span<const Edge>> asked) {
  if (!asked) return 0;
  uint64_t order = ~uint64_t{0};
  for (const Edge& edge : *asked) order = std::min(order, edge.node->order + 1);
  return order;
}

void prefetch_lines(const void* start) {
  const auto* bytes = static_cast<const char*>(start);
  __builtin_prefetch(bytes);
  __builtin_prefetch(bytes + 64);
  __builtin_prefetch(bytes + 128);
}

// Asks the cache for a node far ahead, and for the first saved values of one that it has by now.
void prefetch(const Node& far, Node& near) {
  prefetch_lines(&far);
  if (near.saved_count != 0 && near.saved()[0].storage)
    prefetch_lines(near.saved()[0].storage.get());
}

[[gnu::noinline]] void keep_gradient(const Node& leaf, Ref<Root> buffer) {
  Tensor& kept = as_leaf(&leaf)->grad;
  const bool exclusive = is_exclusive(*buffer);
  const Tensor gradient(std::move(buffer), leaf.layout);
  kept = kept.defined() ? kept + gradient : exclusive ? gradient : clone(gradient);
}

// The kernels of elementwise derivatives go round the instructions, which would report them. A sum
// may hand its own gradient on, and writes nothing then.
void note_gradients(const Observed& op, const Backward& b, const Storage* incoming) {
  const bool passes =
      b.node.code == static_cast<uint8_t>(Op::Add) || b.node.code == static_cast<uint8_t>(Op::Sub);
  for (size_t operand = 0; operand < b.node.edge_count; ++operand) {
    if (!b.wants(operand)) continue;
    const Ref<Root>& buffer = b.sweep.buffers[b.target_slot(operand)];
    if (!buffer || (passes && buffer->storage.get() == incoming)) continue;
    op.writes(View{buffer->storage.get(), b.edge(operand).node->layout.get(), 0});
  }
}

}  // namespace

std::vector<Edge> whole_leaves(std::span<const Ref<Node>> leaves) {
  std::vector<Edge> asked;
  asked.reserve(leaves.size());
  for (const Ref<Node>& leaf : leaves) asked.push_back({leaf, leaf->layout});
  return asked;
}

Sweep::Sweep(std::span<const Tensor> outputs, std::optional<std::span<const Edge>> asked,
             GradOptions options, std::optional<History> known)
    : outputs_(outputs.begin(), outputs.end()),
      asked_(asked),
      retain_(options.retain_graph || options.create_graph),
      history_(known ? std::move(*known) : History(outputs, horizon_of(asked))),
      flags_(history_.entries().size()) {
  gradients_.create_graph = options.create_graph;
  gradients_.recorded = options.create_graph || recorder != nullptr;
  gradients_.buffers.resize(flags_.size());
  if (asked) {
    results_.resize(asked->size());
    for (size_t i = 0; i < asked->size(); ++i) {
      const int32_t position = history_.find((*asked)[i].node.get());
      if (position >= 0) watch(position, (*asked)[i], i);
    }
  }
  connect();
  for (const Tensor& output : outputs) {
    output_edges_.push_back(output.defined() ? output.edge() : Edge{});
    output_positions_.push_back(history_.find(output_edges_.back().node.get()));
  }
}

// Turns the number of each edge's node into the slot that its gradient goes to.
void Sweep::connect() {
  Flags* const all_flags = flags_.data();
  // Usually all ends are asked for. Then every node runs, and each edge leads to its node's slot.
  bool everything = history_.is_plain() && gradients_.buffers.size() == flags_.size();
  for (const int32_t position : history_.sequence()) {
    const History::Entry& entry = history_.entries()[position];
    if (everything && entry.order != 0) {
      all_flags[position] |= kNeeded | kRuns;
      continue;
    }
    Flags flags = all_flags[position];
    const std::span<int32_t> targets = history_.operands(entry);
    for (int32_t& target : targets) {
      if (target < 0) continue;
      if ((all_flags[target] & (kNeeded | kTapped)) != kNeeded) {
        target = route(target, position, &target - targets.data());
        if (target == Gradients::kUnwanted) continue;
      }
      flags |= kNeeded | kRuns;
    }
    all_flags[position] |= flags;
    if (entry.has_extras) {
      if (!asked_ && entry.node->is_leaf()) all_flags[position] |= kNeeded;
      watch_hooks(position, *entry.node);
    }
    everything = everything && (all_flags[position] & (kNeeded | kTapped)) == kNeeded;
  }
}

void Sweep::seed(size_t output, const Tensor& gradient) {
  if (!outputs_[output].requires_grad())
    fail("grad: output ", output, " does not require a gradient");
  if (!(gradient.shape() == outputs_[output].shape())) {
    fail("grad: a seed of shape ", gradient.shape(), " does not fit output ",
         outputs_[output].shape());
  }
  const int32_t position = output_positions_[output];
  if (position < 0 || (flags_[position] & kNeeded) == 0) return;
  const GradMode mode(gradients_.create_graph);
  const Observed pass(Observer::Pass::Backward);
  const Edge& edge = output_edges_[output];
  add(position, tap_for(position, edge.lineage), edge, gradient);
}

[[gnu::always_inline]] inline void Sweep::run_rule(int32_t position, Node& node,
                                                   const int32_t* targets) {
  if (node.released) {
    fail("backward: the values that ", node.rule->name,
         " saved were freed by an earlier backward; pass retain_graph to that one");
  }
  Backward backward(gradients_, node, position, targets);
  if (gradients_.recorded && recorder != nullptr) {
    const Recorder::Within sites(node.site);
    node.rule->backward(backward);
  } else {
    node.rule->backward(backward);
  }
  if (retain_ || node.saved_count == 0) return;
  for (Saved& saved : node.saved()) saved.clear();
  node.released = true;
}

[[gnu::noinline]] void Sweep::run_plain_rule(int32_t position, Node& node) {
  const int32_t* targets = history_.operands(history_.entries()[position]).data();
  const Ref<Root>& buffer = gradients_.buffers[position];
  Storage* incoming = buffer ? buffer->storage.get() : nullptr;
  const Observed op(node, incoming);
  run_rule(position, node, targets);
  if (op && node.rule == &kElementwise) {
    note_gradients(op, Backward(gradients_, node, position, targets), incoming);
  }
}

void Sweep::seed_all(std::span<const Tensor> seeds) {
  if (!seeds.empty() && seeds.size() != outputs_.size()) {
    fail("grad: expected a seed for each of ", outputs_.size(), " outputs, got ", seeds.size());
  }
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const Tensor& output = outputs_[i];
    if (!seeds.empty()) {
      if (seeds[i].defined()) seed(i, seeds[i]);
    } else if (output.numel() == 1) {
      seed(i, ones(output.shape(), output.dtype()));
    } else {
      fail("grad: an output of shape ", output.shape(), " needs a seed; only one element gets 1");
    }
  }
}

std::vector<Tensor> Sweep::run(std::span<const Tensor> seeds) {
  seed_all(seeds);
  visit(history_.sequence());
  return std::move(results_);
}

// From the last of `sequence` to the first.
[[gnu::flatten]] void Sweep::visit(std::span<const int32_t> sequence) {
  const GradMode mode(gradients_.create_graph);
  const Observed pass(Observer::Pass::Backward);
  // Under an observer no node has these flags, so all take the longer way at no cost to the loop.
  const Flags shortest_way = pass ? kWatched : kRuns;
  for (auto next = sequence.rbegin(); next != sequence.rend(); ++next) {
    allow_interrupt();
    const int32_t position = *next;
    const History::Entry& entry = history_.entries()[position];
    Node& node = *entry.node;
    if (sequence.rend() - next > 4)
      prefetch(*history_.entries()[next[4]].node, *history_.entries()[next[2]].node);
    const Flags flags = flags_[position];
    if ((flags & kWatched) != 0) run_watches(position, node);
    gradients_.products.flush(gradients_, position);
    Ref<Root>& buffer = gradients_.buffers[position];
    if (!buffer && (node.size != 0 || !gradients_.parcels.contains(position))) continue;
    if ((flags & (kRuns | kDetours)) == shortest_way) {
      run_rule(position, node, history_.operands(entry).data());
    } else if ((flags & kRuns) != 0) {
      (flags & kDetours) != 0 ? run_with_detours(position, node) : run_plain_rule(position, node);
    } else if (!asked_ && node.is_leaf()) {
      keep_gradient(node, std::move(buffer));
    }
    buffer = {};
  }
}

}  // namespace finegrad
