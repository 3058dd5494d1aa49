#include "finegrad/autograd/sweep.h"

#include "finegrad/ops/create.h"
#include "finegrad/ops/elementwise.h"
#include "finegrad/ops/views.h"
#include "finegrad/tape/lineage.h"
#include "finegrad/tensor/error.h"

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

}  // namespace

Sweep::Sweep(std::span<const Tensor> outputs, std::optional<std::span<const Edge>> asked,
             GradOptions options)
    : outputs_(outputs.begin(), outputs.end()),
      asked_(asked),
      retain_(options.retain_graph || options.create_graph),
      history_(outputs, horizon_of(asked)),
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
    const Edge& edge = output_edges_.back();
    output_slots_.push_back(route(history_.find(edge.node.get()), edge.lineage));
  }
}

void Sweep::watch(int32_t position, const Edge& edge, std::optional<size_t> result) {
  if (edge.layout->may_overlap()) {
    fail("grad: the elements of a view of shape ", edge.layout->sizes,
         " overlap, so it has no gradient of its own; use a clone of it");
  }
  if (edge.lineage >= kDeepLineage) {
    fail("grad: a view of shape ", edge.layout->sizes,
         " is more than three view ops from its base, so its own gradient is not kept apart; use a "
         "clone of it");
  }
  const auto [entry, fresh] = watches_[position].try_emplace(edge.lineage, Watch{position, -1, {}});
  if (fresh && edge.lineage != 0) {
    entry->second.slot = static_cast<int32_t>(gradients_.buffers.size());
    gradients_.buffers.emplace_back();
    flags_[position] |= kTapped;
  }
  flags_[position] |= kWatched;
  if (result) {
    entry->second.results.push_back(*result);
    flags_[position] |= kNeeded;
  }
}

int32_t Sweep::route(int32_t position, Lineage lineage) const {
  if (position < 0 || (flags_[position] & kNeeded) == 0) return Gradients::kUnwanted;
  if (lineage == 0 || (flags_[position] & kTapped) == 0) return position;
  const Watches& watches = watches_.at(position);

  const auto found = watches.find(lineage);
  return found != watches.end() ? found->second.slot : route(position, parent_of(lineage));
}

void Sweep::watch_hooks(int32_t position, const Node& node) {
  if (node.extras && node.extras->hooks) {
    for (const auto& [edge, hook] : *node.extras->hooks) watch(position, edge, std::nullopt);
  }
  if ((flags_[position] & kTapped) == 0) return;
  for (auto& [lineage, watch] : watches_[position]) {
    if (lineage != 0) watch.parent = route(position, parent_of(lineage));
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
        target = route(target, entry.node->edges()[&target - targets.data()].lineage);
        if (target == Gradients::kUnwanted) continue;
      }
      flags |= kNeeded | kRuns;
    }
    all_flags[position] = flags;
    if (entry.has_extras || (flags & kTapped) != 0) {
      if (!asked_ && entry.node->is_leaf()) all_flags[position] |= kNeeded;
      watch_hooks(position, *entry.node);
    }
    everything = everything && (all_flags[position] & (kNeeded | kTapped)) == kNeeded;
  }
}

[[gnu::noinline]] void Sweep::seed(std::span<const Tensor> seeds) {
  for (size_t i = 0; i < outputs_.size(); ++i) {
    if (!seeds.empty() && !seeds[i].defined()) continue;
    const Tensor& output = outputs_[i];
    if (!output.requires_grad()) fail("grad: output ", i, " does not require a gradient");
    if (seeds.empty() && output.numel() != 1) {
      fail("grad: an output of shape ", output.shape(), " needs a seed; only one element gets 1");
    }
    const Tensor given = seeds.empty() ? ones(output.shape(), output.dtype()) : seeds[i];
    if (!(given.shape() == output.shape())) {
      fail("grad: a seed of shape ", given.shape(), " does not fit output ", output.shape());
    }
    if (output_slots_[i] != Gradients::kUnwanted) {
      gradients_.add(output_slots_[i], output_edges_[i], given);
    }
  }
}

void Sweep::run_hooks(int32_t slot, Node& node, Lineage lineage) {
  const Hooks hooks = *node.extras->hooks;  // a hook may remove itself
  for (const auto& [edge, hook] : hooks) {
    if (edge.lineage != lineage) continue;
    const Tensor replacement = hook({gradients_.buffers[slot], edge.layout, edge.offset});
    if (!replacement.defined()) continue;
    if (!(replacement.shape() == edge.layout->sizes)) {
      fail("a hook changed a gradient's shape from ", edge.layout->sizes, " to ",
           replacement.shape());
    }
    gradients_.buffers[slot] = {};
    gradients_.add(slot, {Ref(&node), edge.layout, edge.offset}, replacement);
  }
}

[[gnu::noinline]] void Sweep::run_watches(int32_t position, Node& node) {
  for (const auto& [lineage, watch] : watches_[position]) {
    gradients_.products.flush(gradients_, watch.slot);
    Ref<Root>& buffer = gradients_.buffers[watch.slot];
    if (!buffer) continue;
    if (node.extras && node.extras->hooks) run_hooks(watch.slot, node, lineage);
    for (const size_t result : watch.results) {
      const Edge& edge = (*asked_)[result];
      results_[result] = Tensor(buffer, edge.layout, edge.offset);
    }
    if (lineage != 0) gradients_.add(watch.parent, node, std::move(buffer));
  }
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

[[gnu::flatten]] std::vector<Tensor> Sweep::run(std::span<const Tensor> seeds) {
  if (!seeds.empty() && seeds.size() != outputs_.size()) {
    fail("grad: expected a seed for each of ", outputs_.size(), " outputs, got ", seeds.size());
  }
  const GradMode mode(gradients_.create_graph);
  seed(seeds);
  const std::vector<int32_t>& sequence = history_.sequence();
  for (auto next = sequence.rbegin(); next != sequence.rend(); ++next) {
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
    if ((flags & kRuns) != 0) {
      run_rule(position, node, history_.operands(entry).data());
    } else if (!asked_ && node.is_leaf()) {
      keep_gradient(node, std::move(buffer));
    }
    buffer = {};
  }
  return std::move(results_);
}

}  // namespace finegrad
