// The parts of a sweep that let it run in two halves.
//
// A node is early if one of the first half's leaves lies behind it. The first half visits those.
// One that also has late operands keeps its gradient, and the second half visits it again with the
// early edges cut, along with all late nodes. So each edge is followed once.
#include "finegrad/autograd/sweep.h"
#include "finegrad/ops/postponing.h"
#include "finegrad/tensor/observer.h"

namespace finegrad {

// By slot. A tap's is that of its node.
std::vector<bool> Sweep::find_early(size_t first_late) {
  std::vector<bool> early(gradients_.buffers.size());
  for (const Edge& leaf : asked_->first(first_late)) {
    if (const int32_t position = history_.find(leaf.node.get()); position >= 0)
      early[position] = true;
  }
  for (const int32_t position : history_.sequence()) {
    const History::Entry& entry = history_.entries()[position];
    const std::span<const int32_t> targets = history_.operands(entry);
    for (size_t i = 0; i < targets.size(); ++i) {
      if (targets[i] < 0 || !early[history_.find(entry.node->edges()[i].node.get())]) continue;
      early[position] = early[targets[i]] = true;
    }
  }
  return early;
}

bool Sweep::postpones(int32_t position, const std::vector<bool>& later) {
  const History::Entry& entry = history_.entries()[position];
  Node& node = *entry.node;
  const GradMode no_graph(false);
  if ((flags_[position] & kWatched) != 0) run_watches(position, node);
  flags_[position] &= ~kWatched;
  gradients_.products.flush(gradients_, position);
  if (!gradients_.buffers[position] && !gradients_.parcels.contains(position)) return false;

  const std::span<int32_t> targets = history_.operands(entry);
  Backward backward(gradients_, node, position, targets.data());
  const Ref<Root>& incoming = gradients_.buffers[position];
  const Observed op(node, incoming ? incoming->storage.get() : nullptr);
  std::optional<Recorder::Within> sites;
  if (recorder != nullptr) sites.emplace(node.site);
  if (!finegrad::run_first_half(backward, later)) {
    gradients_.buffers[position] = {};
    return false;
  }
  for (size_t i = 0; i < targets.size(); ++i) {
    if (!later[i]) targets[i] = Gradients::kUnwanted;
  }
  return true;
}

std::vector<Tensor> Sweep::run_first_half(std::span<const Tensor> seeds, size_t first_late) {
  const std::vector<bool> early = find_early(first_late);
  seed_all(seeds);
  const Observed pass(Observer::Pass::Backward);
  std::vector<bool> later;
  const PoolVector<int32_t>& sequence = history_.sequence();
  for (auto next = sequence.rbegin(); next != sequence.rend(); ++next) {
    const int32_t position = *next;
    const History::Entry& entry = history_.entries()[position];
    Node& node = *entry.node;
    if (!early[position] && (flags_[position] & kNeeded) != 0) {
      waiting_.push_back(position);
      continue;
    }
    later.clear();
    for (const int32_t target : history_.operands(entry))
      later.push_back(target >= 0 && !early[target]);
    const bool is_mixed = std::ranges::find(later, true) != later.end();
    if (!is_mixed || (flags_[position] & kDetours) != 0 || node.released) {
      visit({&position, 1});
    } else if (postpones(position, later)) {
      // No other sweep may run what is left of it.
      node.released = true;
      postponed_.push_back(&node);
      waiting_.push_back(position);
      continue;
    }
    if (entry.order != 0) release(node);
  }
  std::ranges::reverse(waiting_);
  return std::exchange(results_, std::vector<Tensor>(results_.size()));
}

std::vector<Tensor> Sweep::run_second_half() {
  for (Node* node : postponed_) node->released = false;
  // A node that saves nothing is not marked by its rule.
  struct Spend {
    const std::vector<Node*>& nodes;
    ~Spend() {
      for (Node* node : nodes) node->released = true;
    }
  } const spend{postponed_};
  visit(std::exchange(waiting_, {}));
  return std::move(results_);
}

std::vector<Sweep::Held> Sweep::held() const {
  std::vector<Held> found;
  const auto add_buffer = [&](Node& node, int32_t slot) {
    if (const Ref<Root>& buffer = gradients_.buffers[slot])
      found.push_back({&node, {buffer->storage.get(), node.layout.get(), node.offset}, true});
  };
  for (const int32_t position : waiting_) {
    Node& node = *history_.entries()[position].node;
    add_buffer(node, position);
    if (const auto watches = watches_.find(position); watches != watches_.end()) {
      for (const auto& [rank, watch] : watches->second) add_buffer(node, watch.slot);
    }
    if (const auto parcel = gradients_.parcels.find(position); parcel != gradients_.parcels.end()) {
      for (const Tensor& kept : parcel->second) {
        if (kept.defined()) found.push_back({&node, kept.view(), true});
      }
    }
    for (const Saved& saved : node.saved()) {
      if (saved.storage) found.push_back({&node, saved.view(), false});
    }
  }
  return found;
}

}  // namespace finegrad
