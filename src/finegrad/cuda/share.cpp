// Where the elements written are known, each belongs to one thread, which makes results repeatable.
// Only sums at run-time indices use atomic additions, as PyTorch's do.
#include "finegrad/cuda/share.h"

#include <algorithm>
#include <numeric>

namespace finegrad::cuda {
namespace {

using Dimensions = std::vector<Dimension>;
using Landing = Launch::Landing;

// A thread gets through this many turns in about the time that another launch takes.
constexpr int64_t kLongTurns = 128;
constexpr int64_t kTurnsPerChunk = 32;
constexpr int64_t kMostTurns = 1024;
// Enough to occupy a large GPU.
constexpr int64_t kManyThreads = int64_t{1} << 17;
constexpr int64_t kWarp = 32;
constexpr int64_t kFewStores = 16;

bool has_table(const Dimension& dimension) { return dimension.axes[0].table != nullptr; }
bool moves(const Dimension& dimension) {
  return has_table(dimension) || dimension.axes[0].stride != 0;
}

// The first operand's element at each position, in row-major order.
std::vector<int64_t> offsets_of(std::span<const Dimension> dimensions) {
  std::vector<int64_t> offsets = {0};
  for (const Dimension& dimension : dimensions) {
    std::vector<int64_t> finer;
    finer.reserve(offsets.size() * dimension.count);
    for (const int64_t start : offsets) {
      for (int64_t i = 0; i < dimension.count; ++i) finer.push_back(start + dimension.axes[0][i]);
    }
    offsets = std::move(finer);
  }
  return offsets;
}

bool strides_nest(std::span<const Dimension> dimensions) {
  std::vector<std::pair<int64_t, int64_t>> steps;
  for (const Dimension& dimension : dimensions) {
    if (has_table(dimension)) return false;
    if (dimension.count > 1)
      steps.emplace_back(std::abs(dimension.axes[0].stride), dimension.count);
  }
  std::ranges::sort(steps);
  int64_t covered = 1;
  for (const auto& [stride, count] : steps) {
    if (stride < covered) return false;
    covered += (count - 1) * stride;
  }
  return true;
}

template <class F>
Launch split_by(Nest nest, const F& is_parallel) {
  Dimensions all = std::exchange(nest.dimensions, {});
  Launch launch{std::move(nest)};
  for (Dimension& dimension : all)
    (is_parallel(dimension) ? launch.nest.dimensions : launch.serial).push_back(dimension);
  return launch;
}

// A dimension along which only the first operand moves.
Dimension of_first(const Nest& nest, Axis axis) {
  Dimension dimension{axis.count, std::vector(nest.operands.size(), kStill)};
  dimension.axes[0] = axis;
  return dimension;
}

// Gives each element that the serial positions reach a thread, which takes those that reach it. If
// they are more than `most`, it gets several.
Launch grouped(Launch launch, Tables& tables, int64_t most) {
  const std::vector<int64_t> offsets = offsets_of(launch.serial);
  std::vector<int64_t>& order = tables.emplace_back(offsets.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int64_t position) { return offsets[position]; });
  std::vector<int64_t>& elements = tables.emplace_back();
  std::vector<int64_t>& starts = tables.emplace_back();
  for (int64_t i = 0; i < std::ssize(order); ++i) {
    if (i > 0 && offsets[order[i]] == elements.back() && i - starts.back() < most) continue;
    elements.push_back(offsets[order[i]]);
    starts.push_back(i);
  }
  starts.push_back(std::ssize(order));
  for (Dimension& dimension : launch.serial) dimension.axes[0] = kStill;
  Dimensions& parallel = launch.nest.dimensions;
  parallel.insert(parallel.begin(),
                  of_first(launch.nest, {std::ssize(elements), 0, elements.data()}));
  launch.turns = Launch::Turns::Group;
  launch.starts = starts.data();
  launch.order = order.data();
  return launch;
}

// For threads that share elements: each writes to the scratch, and another nest combines that.
std::vector<Launch> through_scratch(Launch launch, const Workspace& workspace) {
  Nest& first = launch.nest;
  const Nest::Operand target = first.operands[0];
  first.operands[0].start =
      workspace.scratch(positions_of(first.dimensions) * size_of(target.dtype));
  Nest second{{1, {}, {0}}, first.write, {target, first.operands[0]}, first.dimensions};
  second.starts_afresh = std::exchange(first.starts_afresh, true);
  int64_t stride = 1;
  for (size_t dim = first.dimensions.size(); dim-- > 0;) {
    const Axis dense{first.dimensions[dim].count, stride, nullptr};
    second.dimensions[dim].axes = {std::exchange(first.dimensions[dim].axes[0], dense), dense};
    stride *= dense.count;
  }
  std::vector<Launch> launches = share(std::move(second), workspace);
  launches.insert(launches.begin(), std::move(launch));
  return launches;
}

// Nothing if threads would still meet along the dimensions that stay parallel.
std::vector<Launch> in_groups(const Launch& ungrouped, const Workspace& workspace) {
  const int64_t turns = positions_of(ungrouped.serial);
  Launch launch = grouped(ungrouped, workspace.tables, turns);
  if (!writes_apart(launch.nest.dimensions)) return {};
  const std::span starts(launch.starts, launch.nest.dimensions[0].count + 1);
  const auto is_long = [](int64_t start, int64_t end) { return end - start >= kLongTurns; };
  if (launch.nest.write == Write::Store ||
      std::ranges::adjacent_find(starts, is_long) == starts.end()) {
    return {std::move(launch)};
  }
  return through_scratch(grouped(ungrouped, workspace.tables, kTurnsPerChunk), workspace);
}

int64_t contiguous_operands(const Dimension& dimension) {
  return std::ranges::count_if(dimension.axes, [](const Axis& axis) {
    return axis.table == nullptr && std::abs(axis.stride) == 1;
  });
}

// Whether neighbouring threads read neighbouring memory if they take neighbouring turns.
bool turns_are_innermost(const Launch& launch) {
  const Dimensions& parallel = launch.nest.dimensions;
  const auto read_along = [](Dimension dimension) {
    dimension.axes[0] = kStill;
    return contiguous_operands(dimension);
  };
  return parallel.empty() || read_along(launch.serial.back()) > read_along(parallel.back());
}

// One thread would take too long over a long reduction, and would lose accuracy.
std::vector<Launch> in_chunks(Launch launch, const Workspace& workspace) {
  const int64_t turns = positions_of(launch.serial);
  const int64_t owners = positions_of(launch.nest.dimensions);
  if (launch.nest.write == Write::Store || turns < kLongTurns) return {std::move(launch)};
  const bool is_innermost = turns_are_innermost(launch);
  const int64_t chunks = std::max(std::min(turns / kTurnsPerChunk, kManyThreads / owners),
                                  is_innermost ? kWarp : turns / kMostTurns);
  if (chunks < 2) return {std::move(launch)};

  Dimensions& parallel = launch.nest.dimensions;
  launch.turns = Launch::Turns::Chunk;
  launch.chooser = is_innermost ? parallel.size() : 0;
  parallel.insert(is_innermost ? parallel.end() : parallel.begin(),
                  of_first(launch.nest, {chunks, 0, nullptr}));
  return through_scratch(std::move(launch), workspace);
}

std::vector<Launch> share_shifted(Nest nest, const Workspace& workspace) {
  const Nest::Operand target = nest.operands[0];
  const bool adds = nest.write == Write::Add || nest.write == Write::Sum;
  if (adds && target.dtype != DType::Bool) return {{std::move(nest), {}, Landing::Atomic}};
  if (nest.write != Write::Store || positions_of(nest.dimensions) <= kFewStores) {
    Launch launch = split_by(std::move(nest), [](const Dimension&) { return false; });
    launch.landing = Landing::InTurn;
    return {std::move(launch)};
  }
  const int64_t elements = workspace.bytes_of(target.start.base) / size_of(target.dtype);
  Launch launch{std::move(nest)};
  launch.claims = workspace.scratch(elements * size_of(DType::Int32));
  launch.claims.bytes += target.start.bytes / size_of(target.dtype) * size_of(DType::Int32);
  std::vector<Launch> launches;
  for (const Landing landing : {Landing::Unclaim, Landing::Claim, Landing::IfClaimed})
    launches.emplace_back(launch).landing = landing;
  return launches;
}

}  // namespace

bool writes_apart(std::span<const Dimension> dimensions) {
  if (strides_nest(dimensions)) return true;
  const std::vector<int64_t> offsets = offsets_of(dimensions);
  const auto [lowest, highest] = std::ranges::minmax(offsets);
  std::vector<bool> seen(highest - lowest + 1);
  for (const int64_t offset : offsets) {
    if (seen[offset - lowest]) return false;
    seen[offset - lowest] = true;
  }
  return true;
}

std::vector<Launch> share(Nest nest, const Workspace& workspace) {
  if (positions_of(nest.dimensions) == 0) return {};
  std::erase_if(nest.dimensions, [](const Dimension& dimension) { return dimension.count == 1; });
  if (nest.formula.results.empty()) return {{std::move(nest)}};
  if (nest.operands[0].shift != kNoId) return share_shifted(std::move(nest), workspace);

  Launch launch = split_by(nest, moves);
  if (writes_apart(launch.nest.dimensions)) return in_chunks(std::move(launch), workspace);
  // Lanes often meet while the elements of each stay apart, and then only lanes need a table.
  const auto is_strided = [](const Dimension& of) { return moves(of) && !has_table(of); };
  std::vector<Launch> launches = in_groups(split_by(nest, is_strided), workspace);
  if (!launches.empty()) return launches;
  return in_groups(split_by(nest, [](const Dimension&) { return false; }), workspace);
}

}  // namespace finegrad::cuda
