// The values that one output of one step makes are a block of the arena. In a block either each
// value's elements are together, or the lanes are: then SIMD runs across lanes, whatever the shape
// and order of the elements. Blocks that feed one operand of one step must agree on that, and the
// steps that touch them vote. What the turns of a recurrence leave for a later batch, or for the
// backward pass, is gathered in one block, so that the batch finds it evenly spaced.
#include <bit>
#include <map>
#include <unordered_map>

#include "finegrad/plan/lowering.h"
#include "finegrad/plan/stages.h"

namespace finegrad::plan {
namespace {

constexpr int64_t kFewestLanesInnermost = 12;
constexpr size_t kWider = 4;  // a batch of so many times more lanes reads a series of blocks
constexpr int64_t kNever = -(int64_t{1} << 50);

struct Block {
  std::vector<Id> values;
  int64_t elements = 0;
  size_t last_step = 0;
  bool kept = false;
  bool is_series = false;  // it has taken in the values of later blocks
  Id parent;               // towards the block that speaks for its class
  int64_t votes = 0;
  int64_t fewest_lanes = 0, most_lanes = 0;
};

// Hands out the arena in size classes; the block freed last is the warmest in the cache.
class Arena {
 public:
  explicit Arena(int64_t start) : end_(start) {}

  static int64_t rounded(int64_t bytes) {
    const int64_t grain = std::max<int64_t>(
        8, static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes))) / 8);
    return (bytes + grain - 1) / grain * grain;
  }

  int64_t take(int64_t bytes) {
    if (std::vector<int64_t>& free = free_[bytes]; !free.empty()) {
      const int64_t start = free.back();
      free.pop_back();
      return start;
    }
    const int64_t alignment = bytes >= 256 ? 64 : bytes >= 32 ? 32 : 8;
    const int64_t start = (end_ + alignment - 1) / alignment * alignment;
    end_ = start + bytes + (bytes >= kPage ? kStagger : 0);
    return start;
  }
  void give_back(int64_t start, int64_t bytes) { free_[bytes].push_back(start); }
  int64_t size() const { return end_; }

 private:
  // Large blocks that are walked together must not start a power of two apart, or they would
  // compete for the same few sets of the cache.
  static constexpr int64_t kPage = 4096;
  static constexpr int64_t kStagger = 320;

  int64_t end_;
  std::unordered_map<int64_t, std::vector<int64_t>> free_;
};

class Planner {
 public:
  Planner(Graph& graph, const Schedule& steps)
      : graph_(graph), steps_(steps), block_of_(graph.values.size(), kNoId) {}

  void form_blocks() {
    for (size_t step = 0; step < steps_.size(); ++step) {
      first_block_.push_back(static_cast<Id>(blocks_.size()));
      const Batch& batch = steps_[step];
      for (Id slot = 0; slot < graph_.tasks[batch.lanes[0]].outputs; ++slot)
        form_block(batch, slot);
      for (const Id lane : batch.lanes) {
        for (const Operand& operand : graph_.all(graph_.tasks[lane])) {
          if (const Id block = block_of_[operand.data.value]; block != kNoId)
            blocks_[block].last_step = step;
          if (!operand.shifted()) continue;
          if (const Id block = block_of_[operand.shift.value]; block != kNoId)
            blocks_[block].last_step = step;
        }
      }
    }
    first_block_.push_back(static_cast<Id>(blocks_.size()));
  }

  void hold_vote() {
    for (const Batch& batch : steps_) {
      const Task& task = graph_.tasks[batch.lanes[0]];
      const int64_t vote = vote_of(batch);
      for (Id slot = 0; slot < task.outputs + task.inputs; ++slot) {
        cast_vote(batch, slot, &Operand::data, vote);
        if (graph_.all(task)[slot].shifted()) cast_vote(batch, slot, &Operand::shift, vote);
      }
    }
  }

  void join_series(bool reverse) {
    std::map<std::tuple<uint32_t, DType, int64_t, size_t>, Id> firsts;
    for (Id id = 0; id < blocks_.size(); ++id) {
      Block& block = blocks_[id];
      if (pitch_of(id) != 1 ||
          !(block.kept || steps_[block.last_step].lanes.size() >= kWider * block.values.size())) {
        continue;
      }
      const Value& value = graph_.values[block.values[0]];
      const size_t end = block.kept ? steps_.size() : block.last_step;
      Block& first =
          blocks_[firsts.try_emplace({value.site, value.dtype, value.size, end}, id).first->second];
      if (&first == &block) continue;
      first.is_series = true;
      first.elements += block.elements;
      first.values.insert(first.values.end(), block.values.begin(), block.values.end());
      block.values = {};
    }
    for (Block& block : blocks_) {
      if (!block.is_series) continue;
      std::ranges::sort(block.values);
      if (reverse) std::ranges::reverse(block.values);
    }
  }

  int64_t place(bool reuse) {
    Arena arena(kScalarScratchBytes + (std::ssize(graph_.arena_constants) + 7) / 8 * 8);
    for (const auto& [id, base] : graph_.copied_inputs) {
      Value& value = graph_.values[id];
      const int64_t item = size_of(value.dtype);
      value.location = {kArena, arena.take((value.size * item + 7) / 8 * 8) / item};
    }
    std::vector<std::vector<std::pair<int64_t, int64_t>>> ending(steps_.size());
    for (size_t step = 0; step < steps_.size(); ++step) {
      for (Id id = first_block_[step]; id < first_block_[step + 1]; ++id) {
        if (blocks_[id].values.empty()) continue;
        const auto span = place_block(id, arena);
        if (reuse && !blocks_[id].kept) ending[blocks_[id].last_step].push_back(span);
      }
      for (const auto& [start, bytes] : ending[step]) arena.give_back(start, bytes);
    }
    return arena.size();
  }

 private:
  void form_block(const Batch& batch, Id slot) {
    Block block{.values = {}, .parent = static_cast<Id>(blocks_.size())};
    for (const Id lane : batch.lanes) {
      const Id id = graph_.all(graph_.tasks[lane])[slot].data.value;
      const Value& value = graph_.values[id];
      if (value.placed || block_of_[id] != kNoId) continue;
      block_of_[id] = block.parent;
      block.values.push_back(id);
      block.elements += value.size;
      block.kept = block.kept || value.kept;
      if (value.size != graph_.values[block.values[0]].size) block.votes = kNever;
    }
    block.fewest_lanes = block.most_lanes = std::ssize(block.values);
    if (!block.values.empty()) blocks_.push_back(std::move(block));
  }

  // Positive for lanes innermost, and weighted by the elements moved.
  int64_t vote_of(const Batch& batch) const {
    const Task& task = graph_.tasks[batch.lanes[0]];
    const int64_t lanes = std::ssize(batch.lanes);
    const int64_t numel =
        graph_.all(task).empty() ? 0 : graph_.pattern(graph_.all(task)[0].data).numel();
    if (task.kind == Kind::Call) return kNever;
    if (task.kind == Kind::Product) return -4 * lanes * numel;
    int64_t row = numel;
    for (const Operand& operand : graph_.all(task))
      row = std::min(row, graph_.pattern(operand.data).row_length());
    const bool across_lanes = lanes >= kFewestLanesInnermost && row < kLongRow && !batch.ordered;
    return across_lanes ? lanes * numel : -lanes * numel / 2;
  }

  Id speaker(Id block) {
    while (blocks_[block].parent != block)
      block = blocks_[block].parent = blocks_[blocks_[block].parent].parent;
    return block;
  }

  static void add_votes(Block& block, int64_t votes) {
    block.votes = std::max(block.votes + votes, kNever);
  }

  void cast_vote(const Batch& batch, Id slot, Place Operand::* part, int64_t vote) {
    const auto place = [&](Id lane) -> const Place& {
      return graph_.all(graph_.tasks[lane])[slot].*part;
    };
    const bool moves =
        part == &Operand::data && graph_.all(graph_.tasks[batch.lanes[0]])[slot].shifted();
    if (graph_.pattern(place(batch.lanes[0])).is_point() && !moves) return;
    Id shared = kNoId;
    for (const Id lane : batch.lanes) {
      const Id block = block_of_[place(lane).value];
      if (block == kNoId) {
        vote = kNever;
        continue;
      }
      const Id other = speaker(block);
      if (shared == kNoId) shared = other;
      if (other == shared) continue;
      blocks_[other].parent = shared;
      add_votes(blocks_[shared], blocks_[other].votes);
      blocks_[shared].fewest_lanes =
          std::min(blocks_[shared].fewest_lanes, blocks_[other].fewest_lanes);
      blocks_[shared].most_lanes = std::max(blocks_[shared].most_lanes, blocks_[other].most_lanes);
    }
    if (shared != kNoId) add_votes(blocks_[shared], vote);
  }

  int64_t pitch_of(Id block) {
    const Block& verdict = blocks_[speaker(block)];
    const bool lanes_innermost =
        verdict.votes > 0 && verdict.most_lanes <= 4 * verdict.fewest_lanes;
    return lanes_innermost ? verdict.most_lanes : 1;
  }

  // Returns its start and size in bytes.
  std::pair<int64_t, int64_t> place_block(Id id, Arena& arena) {
    const Block& block = blocks_[id];
    const Value& first = graph_.values[block.values[0]];
    const int64_t pitch = pitch_of(id);
    const bool lanes_innermost = pitch != 1;
    const int64_t item = size_of(first.dtype);
    const int64_t bytes =
        Arena::rounded((lanes_innermost ? pitch * first.size : block.elements) * item);
    const int64_t start = arena.take(bytes);
    int64_t offset = start / item;
    for (const Id each : block.values) {
      Value& value = graph_.values[each];
      value.location = {kArena, offset, pitch};
      offset += lanes_innermost ? 1 : value.size;
    }
    return {start, bytes};
  }

  Graph& graph_;
  const Schedule& steps_;
  std::vector<Id> block_of_;
  std::vector<Id> first_block_;
  std::vector<Block> blocks_;
};

}  // namespace

int64_t lay_out(Graph& graph, const Schedule& steps, bool optimise, bool reverse) {
  Planner planner(graph, steps);
  planner.form_blocks();
  if (optimise) {
    planner.hold_vote();
    planner.join_series(reverse);
  }
  return planner.place(optimise);
}

}  // namespace finegrad::plan
