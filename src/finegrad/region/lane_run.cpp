#include "finegrad/region/lane_run.h"

#include <cstring>
#include <numeric>

#include "finegrad/exec/run.h"
#include "finegrad/kernels/threads.h"
#include "finegrad/tensor/error.h"
#include "finegrad/tensor/pool_vector.h"

namespace finegrad::region {
namespace {

// Calls go through the tree in groups whose frames stay in the cache.
constexpr int64_t kFrameBytes = 256 << 10;
constexpr int64_t kFewestLanes = 16;
constexpr int64_t kMostLanes = 1024;
constexpr int64_t kLine = 64;

using Lanes = std::span<const int32_t>;

// Elements at a stride.
struct Row {
  std::byte* data;
  int64_t stride;
};

// For each i below `count`, copies the `slot.size` elements of `from(i)` to `to(i)`.
template <class To, class From>
void copy_rows(const Slot& slot, size_t count, const To& to, const From& from) {
  const auto copy = [&]<class T>(T) {
    for (size_t i = 0; i < count; ++i) {
      const Row target = to(i);
      const Row source = from(i);
      if (slot.size > 1 && target.stride == 1 && source.stride == 1) {
        std::memcpy(target.data, source.data, slot.size * sizeof(T));
        continue;
      }
      for (int64_t k = 0; k < slot.size; ++k) {
        std::memcpy(target.data + k * target.stride * sizeof(T),
                    source.data + k * source.stride * sizeof(T), sizeof(T));
      }
    }
  };
  const int64_t item = size_of(slot.dtype);
  item == 4 ? copy(int32_t{}) : item == 8 ? copy(int64_t{}) : copy(int8_t{});
}

// For each element of `dense`, its offset under `layout`. Empty if they lie alike.
PoolVector<int64_t> offsets_in(const LayoutData& layout, const LayoutData& dense) {
  PoolVector<int64_t> offsets;
  if (dense.numel <= 1 || layout.strides == dense.strides) return offsets;
  PoolVector<int64_t> places;
  places.reserve(dense.numel);
  for_each_offset(dense.sizes, dense.strides, 0, [&](int64_t at) { places.push_back(at); });
  offsets.resize(places.size());
  const int64_t* next = places.data();
  for_each_offset(dense.sizes, layout.strides, 0, [&](int64_t at) { offsets[*next++] = at; });
  return offsets;
}

// Lanes are counted from the first of the group that is running.
class LaneRun {
 public:
  LaneRun(const PathTree& tree, int64_t group_size, std::span<const LaneArray> inputs,
          const Destination& destination)
      : tree_(tree),
        inputs_(inputs),
        destination_(destination),
        frames_(group_size * tree.frame_bytes()) {
    offsets_.reserve(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      shared_.push_back(inputs[i].stride == 0 && inputs[i].table == nullptr ? 1 : 0);
      offsets_.push_back(offsets_in(*inputs[i].first.layout, *tree.root().path().inputs[i]));
    }
  }

  bool run(int64_t begin, int64_t end) {
    first_ = begin;
    PoolVector<int32_t> lanes(end - begin);
    std::iota(lanes.begin(), lanes.end(), 0);
    return visit(tree_.root(), lanes);
  }

 private:
  bool visit(const TreeNode& node, std::span<int32_t> lanes) {
    if (node.children.empty()) outputs_ = destination_(node.path());
    for (Lanes rest = lanes; !rest.empty();) {
      const int64_t size = node.segment->block_size(std::ssize(rest));
      const Lanes block = rest.first(std::min(size, std::ssize(rest)));
      if (!run_block(node, block, size)) return false;
      rest = rest.subspan(block.size());
    }
    for (const TreeNode& child : node.children) {
      const std::span<int32_t> taken = lanes.first(gather_for(child, node.results.back(), lanes));
      lanes = lanes.subspan(taken.size());
      if (!taken.empty() && !visit(child, taken)) return false;
    }
    return node.children.empty() || lanes.empty();
  }

  // Moves the lanes that go on to `child` to the front, and counts them.
  size_t gather_for(const TreeNode& child, const Slot& compared, std::span<int32_t> lanes) const {
    const std::span<const std::byte> wanted = child.condition;
    size_t count = 0;
    for (int32_t& lane : lanes) {
      const std::byte* value = in_frame(compared, lane);
      const bool goes = wanted.size() == 1 ? *value == wanted[0]
                                           : std::equal(wanted.begin(), wanted.end(), value);
      // Swapping two lanes that both stay changes nothing that matters, and spares a branch.
      std::swap(lane, lanes[count]);
      count += goes ? 1 : 0;
    }
    return count;
  }

  bool run_block(const TreeNode& node, Lanes lanes, int64_t size) {
    const plan::Program& program = node.segment->program(size, shared_);
    const auto room = [&](const Slot& slot) {
      const int64_t count = is_input(slot) && shared_[slot.buffer] != 0 ? 1 : size;
      const bool in_place = count == 1 && (!is_input(slot) || offsets_[slot.buffer].empty());
      return in_place ? 0 : count;
    };
    const auto aligned = [](int64_t bytes) { return (bytes + kLine - 1) / kLine * kLine; };
    const auto bytes = [&](const Slot& x) { return aligned(room(x) * x.size * size_of(x.dtype)); };
    int64_t total = aligned(program.arena_bytes);
    for (const Slot& operand : node.operands) total += bytes(operand);
    const pool::Buffer memory(total);

    bases_.assign({memory.data(), nullptr});
    std::byte* next = memory.data() + aligned(program.arena_bytes);
    for (const Slot& operand : node.operands) {
      const int64_t count = room(operand);
      bases_.push_back(count == 0 ? start_of(operand, lanes[0]) : next);
      if (count != 0) pack(operand, lanes, count, next);
      next += bytes(operand);
    }
    if (exec::run(program, bases_)) return false;
    for (size_t i = 0; i < node.results.size(); ++i)
      deliver(node, i, lanes, program, memory.data());
    return true;
  }

  static bool is_input(const Slot& operand) { return operand.start == Slot::kOutside; }

  std::byte* in_frame(const Slot& slot, int64_t lane) const {
    return frames_.data() + lane * tree_.frame_bytes() + slot.start;
  }

  std::byte* start_of(const Slot& operand, int64_t lane) const {
    return is_input(operand) ? inputs_[operand.buffer][first_ + lane].data
                             : in_frame(operand, lane);
  }

  void pack(const Slot& operand, Lanes lanes, int64_t count, std::byte* to) const {
    const int64_t item = size_of(operand.dtype);
    const auto source = [&](size_t i) {
      return start_of(operand, lanes[std::min(i, lanes.size() - 1)]);
    };
    if (!is_input(operand) || offsets_[operand.buffer].empty()) {
      return copy_rows(
          operand, count, [&](int64_t i) { return Row{to + i * operand.size * item, 1}; },
          [&](size_t i) { return Row{source(i), 1}; });
    }
    const int64_t* offsets = offsets_[operand.buffer].data();
    const Slot element{operand.buffer, operand.dtype, 1, 0};
    for (int64_t i = 0; i < count; ++i, to += operand.size * item) {
      std::byte* from = source(i);
      copy_rows(
          element, operand.size, [&](int64_t k) { return Row{to + k * item, 1}; },
          [&](size_t k) { return Row{from + offsets[k] * item, 1}; });
    }
  }

  void deliver(const TreeNode& node, size_t result, Lanes lanes, const plan::Program& program,
               std::byte* arena) const {
    const Slot& slot = node.results[result];
    const int64_t item = size_of(slot.dtype);
    const auto kept = [&](size_t i) {
      const plan::Location& location = program.kept[i * node.results.size() + result];
      return Row{arena + location.offset * item, location.pitch};
    };
    if (slot.start != Slot::kOutside) {
      return copy_rows(
          slot, lanes.size(), [&](size_t i) { return Row{in_frame(slot, lanes[i]), 1}; }, kept);
    }
    const LaneArray& output = outputs_[result];
    const int64_t stride = output.first.layout->strides[0];
    copy_rows(
        slot, lanes.size(), [&](size_t i) { return Row{output[first_ + lanes[i]].data, stride}; },
        kept);
  }

  const PathTree& tree_;
  std::span<const LaneArray> inputs_;
  const Destination& destination_;
  Shared shared_;
  PoolVector<PoolVector<int64_t>> offsets_;
  pool::Buffer frames_;
  int64_t first_ = 0;
  std::span<const LaneArray> outputs_;  // of the leaf being visited
  PoolVector<std::byte*> bases_;
};

class TreeRoutine final : public Routine {
 public:
  TreeRoutine(std::shared_ptr<const PathTree> tree, size_t outcome)
      : tree_(std::move(tree)),
        outcome_(outcome),
        work_(tree_->work()),
        needs_host_(tree_->needs_host()) {}

  std::string_view name() const override { return "region"; }
  int64_t work() const override { return work_; }
  bool needs_host() const override { return needs_host_; }

  void run(std::span<const Array> outputs, std::span<const Array> inputs) const override {
    std::vector<LaneArray> arrays;
    for (const Array& output : outputs) arrays.push_back({output});
    for (const Array& input : inputs) arrays.push_back({input});
    const std::span<const LaneArray> all = arrays;
    run_lanes(1, all.first(outputs.size()), all.last(inputs.size()));
  }

  void run_lanes(int64_t count, std::span<const LaneArray> outputs,
                 std::span<const LaneArray> inputs) const override {
    const Destination destination = [&](const Path& path) {
      if (path.outcome != outcome_) {
        fail("the paths of a region give different kinds of result");
      }
      return outputs;
    };
    const int threads = needs_host_ ? 1 : kernels::threads_for(count * work_);
    kernels::parallel_for(count, threads, [&](int64_t begin, int64_t end) {
      if (!region::run_lanes(*tree_, begin, end, inputs, destination)) {
        fail("a call of a region took a path that had not been recorded");
      }
    });
  }

 private:
  std::shared_ptr<const PathTree> tree_;
  size_t outcome_;
  int64_t work_;
  bool needs_host_;
};

}  // namespace

bool run_lanes(const PathTree& tree, int64_t begin, int64_t end, std::span<const LaneArray> inputs,
               const Destination& destination) {
  int64_t group = kMostLanes;
  while (group > kFewestLanes && group * tree.frame_bytes() > kFrameBytes) group /= 2;
  LaneRun run(tree, std::min(group, end - begin), inputs, destination);
  for (; begin < end; begin += group) {
    if (!run.run(begin, std::min(begin + group, end))) return false;
  }
  return true;
}

std::shared_ptr<const Routine> as_routine(std::shared_ptr<const PathTree> tree, size_t outcome) {
  return std::make_shared<TreeRoutine>(std::move(tree), outcome);
}

}  // namespace finegrad::region
