// The selections and descriptions that more than one format shows.
#include <algorithm>
#include <numeric>

#include "finegrad/track/show/writers.h"
#include "finegrad/track/units.h"

namespace finegrad::track {
namespace {

constexpr size_t kCurveStretches = 25'000;

std::string distinct(const std::vector<std::string_view>& names) {
  std::vector<std::string_view> seen;
  std::string text;
  for (const std::string_view name : names) {
    if (name.empty() || std::ranges::find(seen, name) != seen.end()) continue;
    text.append(seen.empty() ? "" : ", ").append(name);
    seen.push_back(name);
  }
  return text;
}

std::vector<Id> ids_below(size_t count) {
  std::vector<Id> ids(count);
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
}

}  // namespace

std::string format_shape(const TensorRecord& tensor) {
  std::string text = "[";
  Separator comma(", ");
  for (const int64_t size : tensor.shape) text.append(comma()).append(std::to_string(size));
  return text + "]";
}

std::string savers(const TensorRecord& tensor) {
  std::vector<std::string_view> names;
  for (const SaveRecord& save : tensor.saves) names.push_back(save.op);
  return distinct(names);
}

std::string readers(const TensorRecord& tensor, const Report& report) {
  std::vector<Id> ops;
  for (const SaveRecord& save : tensor.saves) {
    if (save.reader_id != kNone) ops.push_back(save.reader_id);
  }
  std::ranges::sort(ops);
  std::vector<std::string_view> names;
  for (const Id op : ops) names.push_back(report.ops[op].name);
  return distinct(names);
}

std::vector<Id> heaviest_tensors(const Report& report, size_t count) {
  std::vector<Id> ids = ids_below(report.tensors.size());
  count = std::min(count, ids.size());
  const auto rank = [&](Id id) {
    return std::tuple(-idle_weight(report.tensors[id]), -report.tensors[id].nbytes, id);
  };
  std::ranges::partial_sort(ids, ids.begin() + static_cast<ptrdiff_t>(count), {}, rank);
  ids.resize(count);
  return ids;
}

std::vector<MemoryPoint> memory_curve(const Report& report) {
  const std::vector<MemoryPoint>& all = report.memory;
  if (all.size() <= 2 * kCurveStretches) return all;
  const auto stretch = static_cast<ptrdiff_t>(all.size() / kCurveStretches + 1);
  std::vector<MemoryPoint> kept;
  for (auto from = all.begin(); from != all.end();) {
    const auto until = from + std::min(stretch, all.end() - from);
    const auto [low, high] = std::ranges::minmax_element(from, until, {}, &MemoryPoint::total);
    kept.push_back(*std::min(low, high));
    kept.push_back(*std::max(low, high));
    from = until;
  }
  kept.push_back(all.back());
  return kept;
}

std::vector<Id> ops_in_order(const Report& report) {
  std::vector<Id> ids = ids_below(report.ops.size());
  std::ranges::stable_sort(ids, {}, [&](Id id) { return report.ops[id].start; });
  return ids;
}

}  // namespace finegrad::track
