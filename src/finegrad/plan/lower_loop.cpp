// Chooses the loops of an elementwise step: lanes and elements are dimensions alike, and the two
// that suit SIMD best become the columns and rows of its tiles.
#include "finegrad/plan/lowering.h"

namespace finegrad::plan {
namespace {

// Rows this long are tiles by themselves, so that operands are used where they lie.
constexpr int64_t kLongRow = 96;
constexpr int64_t kSmallestSplit = 16384;

struct Dimension {
  int64_t count;
  std::vector<Axis> axes;  // for each stream
  bool apart = false;      // its positions write different elements
};

bool merge(Dimension& outer, const Dimension& inner) {
  for (size_t i = 0; i < inner.axes.size(); ++i) {
    const Axis& a = outer.axes[i];
    const Axis& b = inner.axes[i];
    if (a.table != nullptr || b.table != nullptr || a.stride != b.stride * b.count) return false;
  }
  outer.count *= inner.count;
  outer.apart = outer.apart && inner.apart;
  for (size_t i = 0; i < inner.axes.size(); ++i)
    outer.axes[i] = {outer.count, inner.axes[i].stride, nullptr};
  return true;
}

std::vector<Dimension> element_dimensions(Lowering& lowering, const std::vector<Spread>& spreads) {
  const LayoutData& shape = *spreads[0].pattern->layout;
  std::vector<Dimension> dimensions;
  if (std::ranges::any_of(spreads, [](const Spread& s) { return !s.pattern->table.empty(); })) {
    Dimension& flat = dimensions.emplace_back(Dimension{shape.numel, {}});
    for (const Spread& spread : spreads) {
      std::vector<int64_t> positions;
      positions.reserve(shape.numel);
      spread.pattern->for_each([&](int64_t index) { positions.push_back(index * spread.pitch); });
      flat.axes.push_back(lowering.axis(std::move(positions)));
    }
    return dimensions;
  }
  for (int dim = 0; dim < shape.rank(); ++dim) {
    Dimension& next = dimensions.emplace_back(Dimension{shape.sizes[dim], {}});
    for (const Spread& spread : spreads) {
      next.axes.push_back(
          {next.count, spread.pattern->layout->strides[dim] * spread.pitch, nullptr});
    }
  }
  return dimensions;
}

// Whether positions that differ in a dimension of non-zero stride are different elements.
bool only_repeats_by_broadcast(const Pattern& pattern) {
  Dims sizes = pattern.layout->sizes;
  for (int dim = 0; dim < sizes.size(); ++dim) {
    if (pattern.layout->strides[dim] == 0) sizes[dim] = 1;
  }
  return !Layout(sizes, pattern.layout->strides)->may_overlap();
}

void mark_apart(const Lowering& lowering, const Batch& batch, const Spread& out,
                std::vector<Dimension>& dimensions) {
  const Task& task = lowering.task(batch);
  const bool lanes_apart = dimensions[0].apart = lowering.lanes_write_apart(batch);
  const bool lanes_coincide = out.lanes.table == nullptr && out.lanes.stride == 0;
  if (task.outputs != 0 && lowering.graph.outputs_of(task)[0].shifted()) return;
  if (!(lanes_apart || lanes_coincide) || !only_repeats_by_broadcast(*out.pattern)) return;
  for (size_t dim = 1; dim < dimensions.size(); ++dim) {
    const Axis& axis = dimensions[dim].axes[0];
    dimensions[dim].apart =
        axis.table != nullptr ? !out.pattern->layout->may_overlap() : axis.stride != 0;
  }
}

// Roughly the cycles for each element, were this dimension the columns.
double cost_as_columns(const Dimension& dimension) {
  double cost = 0;
  for (const Axis& axis : dimension.axes) {
    const bool whole_vectors = axis.table == nullptr && (axis.stride == 0 || axis.stride == 1);
    cost += (whole_vectors ? 0.15 : 1.0) + 4.0 / static_cast<double>(dimension.count);
  }
  return cost;
}

void move_cheapest_last(std::span<Dimension> dimensions) {
  if (dimensions.size() < 2) return;
  auto best = dimensions.end() - 1;
  for (auto other = dimensions.begin(); other != dimensions.end(); ++other) {
    if (cost_as_columns(*other) < cost_as_columns(*best)) best = other;
  }
  std::rotate(best, best + 1, dimensions.end());
}

std::vector<Dimension> merged(std::vector<Dimension> dimensions) {
  std::vector<Dimension> fewer;
  for (Dimension& dimension : dimensions) {
    if (dimension.count == 1 || (!fewer.empty() && merge(fewer.back(), dimension))) continue;
    fewer.push_back(std::move(dimension));
  }
  return fewer;
}

void choose_tiles(LoopStep& step) {
  const int64_t columns = step.counts.back();
  const int64_t rows = step.counts[step.counts.size() - 2];
  const int64_t pieces = (columns + kTile - 1) / kTile;
  step.tile_columns = pieces == 1 ? columns : ((columns + pieces - 1) / pieces + 15) / 16 * 16;
  step.tile_rows = columns >= kLongRow ? 1 : std::min(rows, kTile / 2 / columns);
}

}  // namespace

LoopStep lower_loop(Lowering& lowering, const Batch& batch) {
  const Task& task = lowering.task(batch);
  const std::span<const Operand> operands = lowering.graph.all(task);
  std::vector<Spread> spreads;
  for (Id slot = 0; slot < operands.size(); ++slot) spreads.push_back(lowering.spread(batch, slot));
  for (Id slot = 0; slot < operands.size(); ++slot) {
    if (operands[slot].shifted()) spreads.push_back(lowering.spread(batch, slot, &Operand::shift));
  }

  std::vector<Dimension> dimensions = element_dimensions(lowering, spreads);
  dimensions.insert(dimensions.begin(), {std::ssize(batch.lanes), {}});
  for (const Spread& spread : spreads) dimensions[0].axes.push_back(spread.lanes);
  const int64_t elements = dimensions[0].count * spreads[0].pattern->numel();
  const int64_t work = elements * std::ssize(spreads) +
                       elements * std::ssize(lowering.graph.formulas[task.detail].terms);
  if (work >= kSmallestSplit) mark_apart(lowering, batch, spreads[0], dimensions);

  // Writes that may meet must happen in the recorded order: lane by lane, then row-major.
  const bool in_order =
      task.write != Write::Sum && (batch.ordered || (task.outputs != 0 && operands[0].shifted()));
  dimensions = merged(std::move(dimensions));
  if (!in_order && dimensions.size() > 1) {
    move_cheapest_last(dimensions);
    dimensions = merged(std::move(dimensions));
    move_cheapest_last(std::span(dimensions).first(dimensions.size() - 1));
  }
  while (dimensions.size() < 2) {
    dimensions.insert(dimensions.begin(), {1, std::vector<Axis>(spreads.size(), {1, 0, nullptr})});
  }

  LoopStep step;
  step.work = work;
  for (const Dimension& dimension : dimensions) {
    const int64_t wanted = &dimension == &dimensions.back() ? 2 * kTile : 8;
    if (dimension.apart &&
        (step.split < 0 || (step.counts[step.split] < 8 && dimension.count >= wanted))) {
      step.split = static_cast<int>(step.counts.size());
    }
    step.counts.push_back(dimension.count);
  }
  choose_tiles(step);
  std::vector<int64_t> pitches;
  for (size_t i = 0; i < spreads.size(); ++i) {
    Stream stream{spreads[i].start,
                  spreads[i].dtype,
                  dimensions[dimensions.size() - 2].axes[i],
                  dimensions.back().axes[i],
                  {}};
    for (size_t dim = 0; dim + 2 < dimensions.size(); ++dim)
      stream.outer.push_back(dimensions[dim].axes[i]);
    step.streams.push_back(std::move(stream));
    pitches.push_back(spreads[i].pitch);
  }
  lower_formula(lowering.graph, task, lowering.write(batch), pitches, step);
  lowering.program.work += work;
  lowering.program.scratch_bytes =
      std::max(lowering.program.scratch_bytes, (step.scratch_slots + 1) * kSlotBytes);
  return step;
}

}  // namespace finegrad::plan
