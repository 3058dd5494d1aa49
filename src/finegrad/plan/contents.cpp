#include "finegrad/plan/contents.h"

#include <limits>

namespace finegrad::plan {
namespace {

// A longer view of one value that no strides describe is copied rather than given a table.
constexpr int64_t kLongestTable = 4096;
// Copying a piece costs about as much as copying this many more elements.
constexpr int64_t kElementsPerPiece = 64;
constexpr int64_t kFewPieces = 16;

}  // namespace

Contents::Contents(const Trace& trace, Builder& builder)
    : trace_(trace), builder_(builder), buffers_(trace.buffers.size()) {}

void Contents::set(Id buffer, Id value, int64_t offset, int64_t stride) {
  buffers_[buffer] = {.value = value, .offset = offset, .stride = stride, .patches = {}};
}

Id Contents::define(Id buffer) {
  set(buffer, builder_.value(trace_.buffers[buffer].dtype, trace_.buffers[buffer].size));
  buffers_[buffer].unread = true;
  return buffers_[buffer].value;
}

void Contents::patch(Id buffer, const Layout& layout, int64_t offset, const Place& source) {
  State& state = buffers_[buffer];
  state.patches.resize(trace_.buffers[buffer].size);
  state.snapshot = kNoId;
  state.unread = false;
  const Id store = state.last_store = static_cast<Id>(stores_.size());
  stores_.push_back({layout, offset, source, builder_.site, builder_.place});
  indices_.resize(layout->numel);
  int64_t* next = indices_.data();
  builder_.graph.pattern(source).for_each([&](int64_t index) { *next++ = index; });
  next = indices_.data();
  for_each_offset(layout->sizes, layout->strides, offset,
                  [&](int64_t at) { state.patches[at] = {store, static_cast<int32_t>(*next++)}; });
}

bool Contents::is_run(Id buffer) const {
  const State& state = buffers_[buffer];
  return state.value != kNoId && state.patches.empty() &&
         (state.stride == 1 || trace_.buffers[buffer].size == 1);
}

bool Contents::is_zero(Id buffer) const {
  const State& state = buffers_[buffer];
  return state.value != kNoId && state.patches.empty() && builder_.graph.values[state.value].zero;
}

bool Contents::is_one_piece(Id buffer, const Layout& layout, int64_t offset) const {
  const std::vector<Element>& patches = buffers_[buffer].patches;
  if (patches.empty()) return true;
  bool same = true;
  for_each_offset(layout->sizes, layout->strides, offset,
                  [&](int64_t at) { same &= patches[at].store == patches[offset].store; });
  return same;
}

Id Contents::open(Id buffer) {
  State& state = buffers_[buffer];
  if (!state.open && !state.unread) set(buffer, copy(buffer));
  state.open = builder_.graph.values[state.value].cell = true;
  return state.value;
}

Id Contents::copy(Id buffer) {
  const Layout all = builder_.squeezed(Layout::contiguous({trace_.buffers[buffer].size}));
  return assemble(buffer, all, 0, count_visible(buffers_[buffer], all, 0));
}

Place Contents::run(Id buffer) {
  const Id snapshot = buffers_[buffer].snapshot;
  if (!is_run(buffer)) set(buffer, snapshot != kNoId ? snapshot : copy(buffer));
  return {buffers_[buffer].value, kNoId, buffers_[buffer].offset};
}

// The patches stay, so that the next snapshot of a reused scratch array does not wait for this one.
// They go once too many old ones would be copied again each time.
void Contents::take_snapshot(Id buffer) {
  State& state = buffers_[buffer];
  const Layout all = builder_.squeezed(Layout::contiguous({trace_.buffers[buffer].size}));
  const std::vector<Id> stores = count_visible(state, all, 0);
  const auto old = std::ranges::lower_bound(stores, state.stores_seen) - stores.begin();
  state.snapshot = assemble(buffer, all, 0, stores);
  state.stores_seen = static_cast<Id>(stores_.size());
  if (old > kFewPieces) set(buffer, state.snapshot);
}

Place Contents::under(Id buffer, const Layout& layout, int64_t offset) {
  const State& state = buffers_[buffer];
  if (state.stride == 1 && state.value != kNoId) {
    return {state.value, builder_.pattern(layout), state.offset + offset};
  }
  const int64_t stride = state.value == kNoId ? 0 : state.stride;
  Dims strides = layout->strides;
  for (int64_t& each : strides) each *= stride;
  return {state.value == kNoId ? builder_.zero(trace_.buffers[buffer].dtype) : state.value,
          builder_.pattern(Layout(layout->sizes, strides)), state.offset + offset * stride};
}

std::optional<Place> Contents::in_one_value(Id buffer, const Layout& layout, int64_t offset) {
  const State& state = buffers_[buffer];
  const Id first = state.patches[offset].store;
  const Id value = first == kNoId ? state.value : stores_[first].source.value;
  indices_.resize(layout->numel);
  int64_t* next = indices_.data();
  bool same = value != kNoId;
  for_each_offset(layout->sizes, layout->strides, offset, [&](int64_t at) {
    const Element element = state.patches[at];
    if (element.store == kNoId) {
      same &= state.value == value;
      *next++ = state.offset + at * state.stride;
    } else {
      const Place& source = stores_[element.store].source;
      same &= source.value == value;
      *next++ = source.offset + element.index;
    }
  });
  if (!same || builder_.graph.values[value].size > std::numeric_limits<int32_t>::max()) return {};
  Place place = builder_.pattern_through(layout->sizes, indices_);
  if (std::ssize(builder_.graph.pattern(place).table) > kLongestTable) return {};
  place.value = value;
  return place;
}

std::vector<Id> Contents::count_visible(const State& state, const Layout& layout, int64_t offset) {
  std::vector<Id> stores;
  if (state.patches.empty()) return stores;
  for_each_offset(layout->sizes, layout->strides, offset, [&](int64_t at) {
    const Id store = state.patches[at].store;
    if (store != kNoId && stores_[store].visible++ == 0) stores.push_back(store);
  });
  std::ranges::sort(stores);
  return stores;
}

// Each store's piece is a task of its own, so that it batches with its like and fuses with what
// computed it. `stores` are from `count_visible`.
Id Contents::assemble(Id buffer, const Layout& layout, int64_t offset,
                      const std::vector<Id>& stores) {
  const State& state = buffers_[buffer];
  const Id cell = builder_.value(trace_.buffers[buffer].dtype, layout->numel);
  builder_.graph.values[cell].cell = true;
  int64_t patched = 0;
  for (const Id store : stores) {
    stores_[store].cursor = patched;
    patched += stores_[store].visible;
  }
  if (patched < layout->numel && state.value != kNoId) {
    builder_.copy({{cell, builder_.dense_pattern(layout->sizes), 0}},
                  {under(buffer, layout, offset)});
  }
  if (stores.empty()) return cell;

  std::vector<int64_t> positions(patched);
  std::vector<int64_t> sources(patched);
  int64_t position = 0;
  for_each_offset(layout->sizes, layout->strides, offset, [&](int64_t at) {
    if (const Element element = state.patches[at]; element.store != kNoId) {
      const int64_t slot = stores_[element.store].cursor++;
      positions[slot] = position;
      sources[slot] = element.index;
    }
    ++position;
  });
  const bool whole = layout->contiguous && layout->numel == trace_.buffers[buffer].size;
  const uint32_t site = builder_.site;
  const uint32_t place = builder_.place;
  for (const Id id : stores) {
    Store& store = stores_[id];
    const int64_t count = std::exchange(store.visible, 0);
    builder_.site = static_cast<uint32_t>(hash_of(site, store.site));
    builder_.place = store.place;
    if (whole && count == store.layout->numel) {
      builder_.copy({{cell, builder_.pattern(store.layout), store.offset}}, {store.source});
      continue;
    }
    const Dims sizes = count == 1 ? Dims{} : Dims{count};
    Place to =
        builder_.pattern_through(sizes, std::span(positions).subspan(store.cursor - count, count));
    Place from =
        builder_.pattern_through(sizes, std::span(sources).subspan(store.cursor - count, count));
    to.value = cell;
    from.value = store.source.value;
    from.offset += store.source.offset;
    builder_.copy({to}, {from});
  }
  builder_.site = site;
  builder_.place = place;
  return cell;
}

Place Contents::find(Id buffer, const Layout& layout, int64_t offset) {
  State& state = buffers_[buffer];
  state.unread = false;
  if (layout->numel == 0)
    return {builder_.zero(trace_.buffers[buffer].dtype), builder_.pattern(layout), 0};
  if (state.patches.empty()) return under(buffer, layout, offset);
  if (state.snapshot != kNoId) return {state.snapshot, builder_.pattern(layout), offset};
  if (const std::optional<Place> place = in_one_value(buffer, layout, offset)) return *place;

  const Id id =
      assembly_ids_.intern_in(assemblies_, hash_of(state.last_store, layout->hash, offset),
                              {buffer, state.last_store, layout, offset});
  if (id == assembled_.size()) {
    const Layout& view = builder_.squeezed(layout);
    const std::vector<Id> stores = count_visible(state, view, offset);
    const int64_t size = trace_.buffers[buffer].size;
    if (4 * layout->numel >= size ||
        (std::ssize(stores) > kFewPieces && std::ssize(stores) * kElementsPerPiece >= size)) {
      for (const Id store : stores) stores_[store].visible = 0;
      assembled_.push_back(kNoId);  // never read: the snapshot is found first
      take_snapshot(buffer);
      return find(buffer, layout, offset);
    }
    assembled_.push_back(assemble(buffer, view, offset, stores));
  }
  return {assembled_[id], builder_.dense_pattern(layout->sizes), 0};
}

}  // namespace finegrad::plan
