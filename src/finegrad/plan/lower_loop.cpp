// Chooses the loops of an elementwise step: lanes and elements are dimensions alike, and the two
// that suit SIMD best become the columns and rows of its tiles.
#include "finegrad/plan/lowering.h"

namespace finegrad::plan {
namespace {

constexpr int64_t kSmallestSplit = 16384;
constexpr int64_t kShortestInnerLoop = 8;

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

std::vector<Dimension> element_dimensions(Lowering& lowering, std::span<const Spread> spreads) {
  const LayoutData& shape = *spreads[0].pattern->layout;
  std::vector<Dimension> dimensions;
  if (std::ranges::any_of(spreads, [](const Spread& s) { return !s.pattern->table.empty(); })) {
    Dimension& flat = dimensions.emplace_back(Dimension{shape.numel, {}});
    for (const Spread& spread : spreads) {
      std::vector<int64_t> positions;
      positions.reserve(shape.numel);
      spread.pattern->for_each([&](int64_t index) { positions.push_back(index * spread.pitch); });
      flat.axes.push_back(lowering.axis(positions));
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

// The length of the first evenly spaced run of any table.
int64_t shortest_run(const Dimension& dimension) {
  int64_t run = dimension.count;
  for (const Axis& axis : dimension.axes) {
    for (int64_t i = 2; axis.table != nullptr && i < run; ++i) {
      if (axis[i] - axis[i - 1] != axis[1] - axis[0]) run = i;
    }
  }
  return run;
}

// The lanes of nested loops need tables as one dimension, but have strides as several. Splits the
// innermost such loop off `outer`.
std::optional<Dimension> split_inner(Lowering& lowering, Dimension& outer) {
  const int64_t run = shortest_run(outer);
  if (run < kShortestInnerLoop || run == outer.count || outer.count % run != 0) return {};
  Dimension inner{run, {}, outer.apart};
  for (const Axis& axis : outer.axes) {
    const int64_t stride = axis[1] - axis[0];
    for (int64_t start = 0; start < outer.count; start += run) {
      for (int64_t i = 1; i < run; ++i) {
        if (axis[start + i] != axis[start] + i * stride) return {};
      }
    }
    inner.axes.push_back({run, stride, nullptr});
  }
  outer.count /= run;
  std::vector<int64_t> starts(outer.count);
  for (Axis& axis : outer.axes) {
    for (int64_t i = 0; i < outer.count; ++i) starts[i] = axis[i * run];
    axis = lowering.axis(starts);
  }
  return inner;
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

void choose_tiles(Loop& loop) {
  const int64_t columns = loop.counts.back();
  const int64_t rows = loop.counts[loop.counts.size() - 2];
  const int64_t pieces = (columns + kTile - 1) / kTile;
  loop.tile_columns = pieces == 1 ? columns : ((columns + pieces - 1) / pieces + 15) / 16 * 16;
  loop.tile_rows = std::clamp<int64_t>(kTile / columns, 1, rows);
  loop.one_tile = loop.counts.size() == 2 && loop.tile_rows == rows && pieces == 1;
}

Loop loop_over(const std::vector<Dimension>& dimensions, std::span<const Spread> spreads) {
  Loop loop;
  for (const Dimension& dimension : dimensions) {
    const int64_t wanted = &dimension == &dimensions.back() ? 2 * kTile : 8;
    if (dimension.apart &&
        (loop.split < 0 || (loop.counts[loop.split] < 8 && dimension.count >= wanted))) {
      loop.split = static_cast<int>(loop.counts.size());
    }
    loop.counts.push_back(dimension.count);
  }
  choose_tiles(loop);
  const size_t outer = dimensions.size() - 2;
  for (size_t i = 0; i < spreads.size(); ++i) {
    Stream stream{spreads[i].dtype, dimensions[outer].axes[i], dimensions.back().axes[i], {}};
    for (size_t dim = 0; dim < outer; ++dim) stream.outer.push_back(dimensions[dim].axes[i]);
    loop.streams.push_back(std::move(stream));
  }
  return loop;
}

void note_formula(const Lowering& lowering, const Batch& batch, std::span<const Spread> spreads,
                  Loop& loop) {
  loop.formula = lowering.task(batch).detail;
  loop.write = lowering.write(batch);
  const std::span<const Operand> operands = lowering.graph.all(lowering.task(batch));
  auto shift = static_cast<Id>(operands.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!operands[i].shifted()) continue;
    loop.streams[i].shift = shift++;
    loop.streams[i].shift_scale = spreads[i].pitch;
  }
}

Loop make_loop(Lowering& lowering, const Batch& batch, std::span<const Spread> spreads) {
  const Task& task = lowering.task(batch);
  std::vector<Dimension> dimensions = element_dimensions(lowering, spreads);
  dimensions.insert(dimensions.begin(), {std::ssize(batch.lanes), {}});
  for (const Spread& spread : spreads) dimensions[0].axes.push_back(spread.lanes);
  const int64_t elements = dimensions[0].count * spreads[0].pattern->numel();
  const int64_t work = elements * std::ssize(spreads) +
                       elements * std::ssize(lowering.graph.formulas[task.detail].terms);
  if (work >= kSmallestSplit) mark_apart(lowering, batch, spreads[0], dimensions);
  while (std::optional<Dimension> inner = split_inner(lowering, dimensions[0]))
    dimensions.insert(dimensions.begin() + 1, std::move(*inner));

  // Writes that may meet must happen in the recorded order: lane by lane, then row-major.
  const bool in_order =
      lowering.write(batch) != Write::Sum &&
      (batch.ordered || (task.outputs != 0 && lowering.graph.outputs_of(task)[0].shifted()));
  dimensions = merged(std::move(dimensions));
  if (!in_order && dimensions.size() > 1) {
    move_cheapest_last(dimensions);
    dimensions = merged(std::move(dimensions));
    move_cheapest_last(std::span(dimensions).first(dimensions.size() - 1));
  }
  while (dimensions.size() < 2) {
    dimensions.insert(dimensions.begin(), {1, std::vector<Axis>(spreads.size(), {1, 0, nullptr})});
  }

  Loop loop = loop_over(dimensions, spreads);
  loop.work = work;
  note_formula(lowering, batch, spreads, loop);
  lower_formula(lowering, batch, in_order, loop);
  return loop;
}

}  // namespace

LoopStep lower_loop(Lowering& lowering, const Batch& batch) {
  Program& program = lowering.program;
  const Lowering::Operands operands = lowering.operands(batch);
  if (operands.body == kNoId) {
    operands.body = static_cast<Id>(program.loops.size());
    program.loops.push_back(make_loop(lowering, batch, operands.spreads));
  }
  const Loop& loop = program.loops[operands.body];
  program.work += loop.work;
  program.scratch_bytes = std::max(program.scratch_bytes, (loop.scratch_slots + 1) * kSlotBytes);
  return {&loop, operands.starts};
}

}  // namespace finegrad::plan
