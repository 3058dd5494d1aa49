// The parts of a sweep that watch a gradient: for a result, for a hook, and for a view of its own.
#include "finegrad/autograd/sweep.h"
#include "finegrad/tensor/error.h"

namespace finegrad {
namespace {

[[noreturn]] void refuse_view(const Dims& shape, const char* cause) {
  fail("grad: expected a view whose own gradient can be kept apart, got one of shape ", shape, " ",
       cause, "; use a clone of it");
}

}  // namespace

Edge Sweep::Watch::place(const Edge& edge) const {
  if (anchor == nullptr) return {view.node, edge.layout, edge.offset};
  const Shadow* shadow = edge.lineage.shadow_in(anchor);
  if (shadow == nullptr || !(shadow->layout->sizes == edge.layout->sizes)) {
    refuse_view(view.layout->sizes,
                "whose elements overlap, and that was indexed by tensors or flattened in part");
  }
  if (edge.layout->shift.amount)
    refuse_replay("it indexes an expanded view whose gradient it asks");
  return {dense, shadow->layout, shadow->offset};
}

int32_t Sweep::add_slot() {
  gradients_.buffers.emplace_back();
  return static_cast<int32_t>(gradients_.buffers.size() - 1);
}

void Sweep::watch(int32_t position, const Edge& edge, std::optional<size_t> result) {
  const auto [entry, fresh] = watches_[position].try_emplace(rank_of(edge.lineage));
  Watch& watch = entry->second;
  if (fresh) {
    Node& node = *history_.entries()[position].node;
    watch.view = {Ref(&node), edge.layout, edge.offset, edge.lineage};
    watch.slot = edge.lineage ? add_slot() : position;
    if (edge.lineage) flags_[position] |= kTapped;
    if (edge.lineage.is_anonymous()) refuse_view(edge.layout->sizes, "from before its history");
    if (edge.layout->may_overlap()) {
      const std::span<const Shadow> shadows = edge.lineage.shadows();
      if (shadows.empty()) refuse_view(edge.layout->sizes, "whose elements overlap");
      watch.anchor = shadows.back().anchor;
      watch.dense = relay_node(watch.anchor->dense_layout(), node.dtype, {});
    }
  }
  flags_[position] |= kWatched;
  if (result) {
    watch.results.push_back(*result);
    flags_[position] |= kNeeded;
  }
}

const Sweep::Watch* Sweep::tap_for(int32_t position, Lineage lineage) const {
  if (position < 0 || (flags_[position] & kTapped) == 0) return nullptr;
  const Watches& watches = watches_.at(position);
  auto oldest = watches.rbegin();
  if (!oldest->second.view.lineage) ++oldest;
  for (; lineage.serial() >= oldest->first.first; lineage = lineage.parent()) {
    const auto found = watches.find(rank_of(lineage));
    if (found != watches.end()) return &found->second;
  }
  return nullptr;
}

int32_t Sweep::route(int32_t position, int32_t user, size_t operand) {
  if ((flags_[position] & kNeeded) == 0) return Gradients::kUnwanted;
  const Watch* tap = tap_for(position, history_.entries()[user].node->edges()[operand].lineage);
  if (tap == nullptr) return position;
  if (tap->anchor == nullptr) return tap->slot;
  flags_[user] |= kDetours;
  return detours_[user].emplace_back(Detour{operand, add_slot(), tap}).slot;
}

void Sweep::watch_hooks(int32_t position, const Node& node) {
  if (!node.extras || !node.extras->hooks) return;
  for (const auto& [edge, hook] : *node.extras->hooks) watch(position, edge, std::nullopt);
}

void Sweep::add(int32_t position, const Watch* tap, const Edge& edge, const Tensor& gradient) {
  if (tap == nullptr) return gradients_.add(position, edge, gradient);
  gradients_.add(tap->slot, tap->place(edge), gradient);
}

// For the time of the rule, each such edge leads to a node of its own that is laid out densely.
void Sweep::run_with_detours(int32_t position, Node& node) {
  struct Restore {
    std::vector<std::pair<Edge*, Edge>> edges;
    ~Restore() {
      for (auto& [place, edge] : edges) *place = std::move(edge);
    }
  } originals;
  const std::vector<Detour>& detours = detours_.at(position);
  for (const Detour& detour : detours) {
    Edge& edge = node.edges()[detour.operand];
    const Layout layout = Layout::contiguous(edge.layout->sizes);
    Edge relay{relay_node(layout, edge.node->dtype, edge), layout};
    originals.edges.emplace_back(&edge, std::exchange(edge, std::move(relay)));
  }
  run_plain_rule(position, node);
  for (size_t i = 0; i < detours.size(); ++i) {
    gradients_.products.flush(gradients_, detours[i].slot);
    const auto& [relay, edge] = originals.edges[i];
    if (Ref<Root> buffer = std::exchange(gradients_.buffers[detours[i].slot], {}))
      add(position, detours[i].tap, edge, {std::move(buffer), relay->layout});
  }
}

void Sweep::run_hooks(const Watch& watch, const Hooks& hooks) {
  const Edge place = watch.place(watch.view);
  for (const auto& [edge, hook] : hooks) {
    if (edge.lineage != watch.view.lineage) continue;
    const Tensor replacement = hook({gradients_.buffers[watch.slot], place.layout, place.offset});
    if (!replacement.defined()) continue;
    if (!(replacement.shape() == edge.layout->sizes)) {
      fail("a hook changed a gradient's shape from ", edge.layout->sizes, " to ",
           replacement.shape());
    }
    gradients_.buffers[watch.slot] = {};
    gradients_.add(watch.slot, place, replacement);
  }
}

void Sweep::run_watches(int32_t position, Node& node) {
  for (const auto& [rank, watch] : watches_[position]) {
    gradients_.products.flush(gradients_, watch.slot);
    Ref<Root>& buffer = gradients_.buffers[watch.slot];
    if (!buffer) continue;
    // A copy, since a hook may remove itself.
    if (node.extras && node.extras->hooks) run_hooks(watch, Hooks(*node.extras->hooks));
    bool sinks = false;
    for (const size_t result : watch.results) {
      const Edge place = watch.place((*asked_)[result]);
      results_[result] = Tensor(buffer, place.layout, place.offset);
      sinks = sinks || result >= first_sink_;
    }
    if (sinks) buffer = {};
    if (sinks || !watch.view.lineage) continue;
    const Watch* parent = tap_for(position, watch.view.lineage.parent());
    if (watch.anchor == nullptr && (parent == nullptr || parent->anchor == nullptr)) {
      gradients_.add(parent == nullptr ? position : parent->slot, node, std::move(buffer));
    } else {
      const Edge place = watch.place(watch.view);
      add(position, parent, watch.view, {std::move(buffer), place.layout, place.offset});
    }
  }
}

}  // namespace finegrad
