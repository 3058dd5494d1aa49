// The parts of a sweep that let its caller stop at each level of the outputs.
#include <algorithm>

#include "finegrad/autograd/sweep.h"

namespace finegrad {

// A node can run once every output behind which it lies has its seed. Ends wait for the last level.
void Sweep::stage(std::span<const int32_t> levels, size_t first_sink) {
  first_sink_ = first_sink;
  stages_.assign(history_.entries().size(), std::numeric_limits<int32_t>::max());
  for (size_t i = 0; i < levels.size(); ++i) {
    const int32_t position = history_.find(output_edges_[i].node.get());
    if (position >= 0) stages_[position] = std::min(stages_[position], levels[i]);
  }
  waiting_.assign(history_.sequence().begin(), history_.sequence().end());
  for (auto next = waiting_.rbegin(); next != waiting_.rend(); ++next) {
    const History::Entry& entry = history_.entries()[*next];
    if (entry.order == 0) {
      stages_[*next] = 0;
      continue;
    }
    for (const Edge& edge : entry.node->edges()) {
      const int32_t operand = history_.find(edge.node.get());
      if (operand >= 0) stages_[operand] = std::min(stages_[operand], stages_[*next]);
    }
  }
  std::ranges::stable_sort(waiting_, {}, [&](int32_t position) { return stages_[position]; });
  for (const auto& [position, watches] : watches_) {
    for (const auto& [rank, watch] : watches) {
      for (const size_t result : watch.results) watch_of_[result] = &watch;
    }
  }
}

void Sweep::run_down_to(int32_t level) {
  const auto later = [&](int32_t position) { return stages_[position] < level; };
  const auto first = std::ranges::partition_point(waiting_, later);
  visit({first, waiting_.end()});
  waiting_.erase(first, waiting_.end());
}

Tensor Sweep::withdraw(size_t asked) {
  if (results_[asked].defined()) return std::exchange(results_[asked], {});
  const auto found = watch_of_.find(asked);
  if (found == watch_of_.end()) return {};
  const Watch& watch = *found->second;
  gradients_.products.flush(gradients_, watch.slot);
  Ref<Root> buffer = std::exchange(gradients_.buffers[watch.slot], {});
  if (!buffer) return {};
  const Edge place = watch.place((*asked_)[asked]);
  return {std::move(buffer), place.layout, place.offset};
}

}  // namespace finegrad
