#include "finegrad/autograd/view_set.h"

#include <algorithm>

#include "finegrad/autograd/history.h"

namespace finegrad {

ViewSet::ViewSet(std::span<const Tensor> tensors) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].defined() || !tensors[i].requires_grad()) continue;
    const Lineage& lineage = tensors[i].lineage();
    Views& views = positions_[tensors[i].root().node.get()];
    views.by_label.emplace(lineage.key(), i);
    if (lineage) views.oldest = std::min(views.oldest, lineage.serial());
  }
}

bool has_doubtful_gradient(std::span<const Tensor> outputs, std::span<const Tensor> views,
                           WriteClock clock) {
  if (std::ranges::none_of(views, is_stale)) return false;
  const ViewSet set(views);
  const History history(outputs);
  bool doubtful = false;
  for (const History::Entry& entry : history.entries()) {
    const auto judge = [&](size_t position, const Lineage& child) {
      if (!is_stale(views[position])) return;
      const Storage& storage = views[position].storage();
      const std::optional<uint64_t> written_at = clock != nullptr ? clock(storage) : std::nullopt;
      // A recorded write makes a new node, which no earlier use leads to.
      const bool is_later =
          storage.write_recorded || (written_at && entry.node->order > *written_at);
      doubtful = doubtful || !is_later || (child && child.serial() <= storage.views_written);
    };
    for (const Edge& edge : entry.node->edges())
      set.for_each_passed(edge.node.get(), edge.lineage, judge);
  }
  return doubtful;
}

}  // namespace finegrad
