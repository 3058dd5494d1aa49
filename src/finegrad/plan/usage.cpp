#include "finegrad/plan/usage.h"

#include <algorithm>

namespace finegrad::plan {
namespace {

using How = Usage::Use::How;

// The shape that a batch writes through one operand, if that has `size` elements.
Dims shape_of(const Pattern& pattern, int64_t lanes, int64_t size) {
  Dims shape;
  int64_t count = 1;
  for (int dim = 0; dim < pattern.layout->rank(); ++dim) {
    const int64_t length = pattern.layout->sizes[dim];
    if (pattern.table.empty() && pattern.layout->strides[dim] == 0 && length > 1) continue;
    shape.push_back(length);
    count *= length;
  }
  if (count == size) return shape;
  if (count * lanes != size || shape.size() == kMaxRank) return {size};
  shape.insert(0, lanes);
  return shape;
}

}  // namespace

UsageBuilder::UsageBuilder(const Graph& graph, const Request& request)
    : graph_(graph), homes_(graph.values.size()) {
  for (size_t value = 0; value < homes_.size(); ++value) {
    const Id base = graph.values[value].location.base;
    if (base >= request.first_output) {
      homes_[value].output = base - request.first_output;
    } else if (base >= kFirstInput) {
      homes_[value].input = base - kFirstInput;
    }
  }
  for (const auto& copy : graph.copied_inputs) homes_[copy.first].input = copy.second - kFirstInput;
  for (Id output = 0; output < graph.outputs.size(); ++output) {
    homes_[graph.outputs[output].value].output = output;
  }
}

void UsageBuilder::use(Id block, How how, Id step) {
  if (std::exchange(used_at_[block][static_cast<int>(how)], step) == step) return;
  usage_.uses.push_back({how, block});
  usage_.blocks[block].last_step = step;
}

void UsageBuilder::read(Id value, Id step) {
  Home& home = homes_[value];
  if (home.block != kNoId) return use(home.block, How::Read, step);
  if (home.input == kNoId || std::exchange(home.read_at, step) == step) return;
  const Value& input = graph_.values[value];
  const int64_t bytes =
      input.location.base == kArena ? 0 : input.location.offset * size_of(input.dtype);
  usage_.uses.push_back({How::ReadInput, home.input, bytes});
}

// One block for the new values in the arena, and one for each that is an output.
void UsageBuilder::make_blocks(const Batch& batch, Id slot) {
  const auto first = static_cast<Id>(usage_.blocks.size());
  Id shared = kNoId;
  for (const Id lane : batch.lanes) {
    const Id id = graph_.all(graph_.tasks[lane])[slot].data.value;
    Home& home = homes_[id];
    if (home.block != kNoId) continue;
    home.block = home.output == kNoId ? shared : kNoId;
    if (home.block == kNoId) {
      home.block = static_cast<Id>(usage_.blocks.size());
      usage_.blocks.push_back(
          {.shape = {}, .dtype = graph_.values[id].dtype, .output = home.output});
      used_at_.push_back({kNoId, kNoId});
      if (home.output == kNoId) shared = home.block;
    }
    usage_.blocks[home.block].size += graph_.values[id].size;
  }
  const Task& task = graph_.tasks[batch.lanes[0]];
  const Pattern& pattern = graph_.pattern(graph_.all(task)[slot].data);
  for (Usage::Block& block : std::span(usage_.blocks).subspan(first)) {
    block.shape = shape_of(pattern, std::ssize(batch.lanes), block.size);
    // A weight's gradient is often computed as its transpose.
    const bool is_turned = task.kind == Kind::Product && block.shape == pattern.layout->sizes &&
                           pattern.layout->strides[1] > 1;
    if (is_turned) std::swap(block.shape[0], block.shape[1]);
  }
}

void UsageBuilder::add(const Batch& batch, Id step) {
  for (Id slot = 0; slot < graph_.tasks[batch.lanes[0]].outputs; ++slot) make_blocks(batch, slot);
  for (const Id lane : batch.lanes) {
    const Task& task = graph_.tasks[lane];
    graph_.for_each_read(task, [&](const Place& place) { read(place.value, step); });
    for (const Operand& output : graph_.outputs_of(task)) {
      use(homes_[output.data.value].block, How::Write, step);
    }
  }
  usage_.ends.resize(step + 1);
  usage_.ends[step] = static_cast<Id>(usage_.uses.size());
}

Usage UsageBuilder::finish() {
  for (const Place& start : graph_.kept) {
    const Id block = homes_[start.value].block;
    if (block == kNoId) continue;
    usage_.blocks[block].kept = true;
    usage_.kept.emplace_back(graph_.start_of(start) * size_of(graph_.values[start.value].dtype),
                             block);
  }
  std::ranges::sort(usage_.kept);
  return std::move(usage_);
}

}  // namespace finegrad::plan
