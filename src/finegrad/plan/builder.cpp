#include "finegrad/plan/builder.h"

#include <cstring>

namespace finegrad::plan {
namespace {

// The strides that lead through `indices`, if any do.
std::optional<Dims> strides_through(const Dims& sizes, std::span<const int64_t> indices) {
  Dims strides = sizes;
  int64_t step = 1;
  for (int dim = sizes.size() - 1; dim >= 0; step *= sizes[dim--]) {
    strides[dim] = sizes[dim] == 1 ? 0 : indices[step] - indices[0];
    if (strides[dim] < 0) return std::nullopt;
  }
  const int64_t* next = indices.data();
  int64_t differences = 0;
  for_each_offset(sizes, strides, indices[0], [&](int64_t at) { differences |= at ^ *next++; });
  return differences == 0 ? std::optional(strides) : std::nullopt;
}

}  // namespace

Id Builder::value(DType dtype, int64_t size) {
  graph.values.push_back({.dtype = dtype, .site = site, .size = size});
  return static_cast<Id>(graph.values.size() - 1);
}

Id Builder::constant(DType dtype, std::span<const std::byte> bytes) {
  const int64_t item = size_of(dtype);
  const int64_t size = std::ssize(bytes) / item;
  std::vector<std::byte>& pool = size <= kSmall ? graph.arena_constants : graph.constants;
  const auto fresh = static_cast<Id>(graph.values.size());
  const Id id = constant_ids_.intern(hash_elements(bytes), fresh, [&](Id other) {
    const Value& known = graph.values[other];
    return known.dtype == dtype && known.size == size &&
           std::ranges::equal(bytes,
                              std::span(pool).subspan(known.location.offset * item, bytes.size()));
  });
  if (id != fresh) return id;
  const int64_t offset = (std::ssize(pool) + item - 1) / item;
  pool.resize(offset * item);
  pool.insert(pool.end(), bytes.begin(), bytes.end());
  const bool zero = size == 1 && std::ranges::count(bytes, std::byte{0}) == item;
  graph.values.push_back({.dtype = dtype,
                          .placed = true,
                          .zero = zero,
                          .size = size,
                          .location = {size <= kSmall ? kArena : kConstants, offset}});
  return id;
}

Id Builder::zero(DType dtype) {
  constexpr std::byte kZeros[8] = {};
  return constant(dtype, std::span(kZeros).first(size_of(dtype)));
}

Id Builder::pattern(const Layout& layout) {
  const auto fresh = static_cast<Id>(graph.patterns.size());
  const Id id = pattern_ids_.intern(layout->hash, fresh, [&](Id other) {
    return graph.patterns[other].layout == layout && graph.patterns[other].table.empty();
  });
  if (id == fresh) graph.patterns.push_back({layout, {}, layout->extent});
  return id;
}

Place Builder::pattern_through(const Dims& sizes, std::span<const int64_t> indices) {
  if (const std::optional<Dims> strides = strides_through(sizes, indices)) {
    return {kNoId, pattern(Layout(sizes, *strides)), indices[0]};
  }
  const int64_t lowest = *std::ranges::min_element(indices);
  table_.resize(indices.size());
  for (size_t i = 0; i < indices.size(); ++i) table_[i] = static_cast<int32_t>(indices[i] - lowest);
  const auto fresh = static_cast<Id>(graph.patterns.size());
  const uint64_t hash = hash_elements<int32_t>(table_);
  const Id id = pattern_ids_.intern(hash, fresh, [&](Id other) {
    return graph.patterns[other].table == table_ && graph.patterns[other].layout->sizes == sizes;
  });
  if (id == fresh) {
    graph.patterns.push_back(
        {Layout::contiguous(sizes), table_, *std::ranges::max_element(table_) + 1});
  }
  return {kNoId, id, lowest};
}

const Layout& Builder::squeezed(const Layout& layout) {
  if (std::ranges::find(layout->sizes, 1) == layout->sizes.end()) return layout;
  const Id id = squeezed_ids_.intern_in(unsqueezed_, layout->hash, layout);
  if (id == squeezed_.size()) {
    Layout rest = layout;
    for (int dim = layout->rank() - 1; dim >= 0; --dim) {
      if (layout->sizes[dim] == 1) rest = rest.without(dim);
    }
    squeezed_.push_back(rest);
  }
  return squeezed_[id];
}

void Builder::add(Task task, std::span<const Operand> outputs, std::span<const Operand> inputs) {
  task.site = site;
  task.place = place;
  task.first = static_cast<Id>(graph.operands.size());
  task.outputs = static_cast<Id>(outputs.size());
  task.inputs = static_cast<Id>(inputs.size());
  for (const Operand& operand : outputs) graph.operands.push_back(operand);
  for (const Operand& operand : inputs) graph.operands.push_back(operand);
  graph.tasks.push_back(task);
}

Place Builder::gather(const Operand& from) {
  const Layout layout = graph.pattern(from.data).layout;
  const Place to{value(graph.values[from.data.value].dtype, layout->numel),
                 dense_pattern(layout->sizes), 0};
  copy({to}, from);
  return to;
}

}  // namespace finegrad::plan
