// Some tensors with a history, and which of them a gradient passes through on its way along an
// edge.
#pragma once

#include <map>
#include <span>

#include "finegrad/tape/tensor.h"

namespace finegrad {

// Whether its base has been written since the view was made.
inline bool is_stale(const Tensor& view) {
  return view.lineage() && view.lineage().serial() <= view.storage().views_written;
}

class ViewSet {
 public:
  // Those without a history are left out. The others must outlive the set.
  explicit ViewSet(std::span<const Tensor> tensors);

  bool empty() const { return positions_.empty(); }

  // Calls `f(position, child)` for each tensor that `lineage` is or descends from, the nearest
  // first. `child` is the next view on the way down from it, or a root's label if there is none.
  template <class F>
  void for_each_passed(const Node* node, Lineage lineage, const F& f) const {
    const auto views = positions_.find(node);
    if (views == positions_.end()) return;
    for (Lineage child;; child = std::exchange(lineage, lineage.parent())) {
      if (lineage.serial() < views->second.oldest) lineage = {};
      const auto found = views->second.by_label.find(lineage.key());
      if (found != views->second.by_label.end()) f(found->second, child);
      if (!lineage) return;
    }
  }

 private:
  struct Views {
    uint32_t oldest = ~uint32_t{0};  // of the serials, apart from a root's own
    std::map<uint64_t, size_t> by_label;
  };

  std::map<const Node*, Views> positions_;
};

// `Node::now()` at the last write to a storage, if that is known.
using WriteClock = std::optional<uint64_t> (*)(const Storage&);

// Whether the gradient of `outputs` for one of `views` depends on how a write to its base is taken.
// PyTorch then forgets the view's earlier uses, and the views that were taken of it.
bool has_doubtful_gradient(std::span<const Tensor> outputs, std::span<const Tensor> views,
                           WriteClock clock = nullptr);

}  // namespace finegrad
