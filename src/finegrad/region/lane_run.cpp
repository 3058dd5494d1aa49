#include "finegrad/region/lane_run.h"

#include <cstring>
#include <deque>
#include <numeric>

#include "finegrad/exec/run.h"
#include "finegrad/kernels/threads.h"
#include "finegrad/tensor/error.h"
#include "finegrad/tensor/pool.h"

namespace finegrad::region {
namespace {

// Calls go through the tree in groups whose frames stay in the cache.
constexpr int64_t kFrameBytes = 256 << 10;
constexpr int64_t kFewestLanes = 16;
constexpr int64_t kMostLanes = 1024;

using Lanes = std::span<const int64_t>;

// to[i * to_stride] = from[position(i)]
template <class Position>
void copy(DType dtype, std::byte* to, int64_t to_stride, const std::byte* from, int64_t count,
          const Position& position) {
  with_type(dtype, [&]<class T>(T) {
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(to + i * to_stride * sizeof(T), from + position(i) * sizeof(T), sizeof(T));
    }
  });
}

void copy(DType dtype, std::byte* to, int64_t to_stride, const std::byte* from, int64_t from_stride,
          int64_t count) {
  if (count > 1 && to_stride == 1 && from_stride == 1) {
    std::memcpy(to, from, count * size_of(dtype));
  } else {
    copy(dtype, to, to_stride, from, count, [&](int64_t i) { return i * from_stride; });
  }
}

// For each element of `dense`, its offset under `layout`. Empty if they lie alike.
std::vector<int64_t> offsets_in(const LayoutData& layout, const LayoutData& dense) {
  std::vector<int64_t> offsets;
  if (layout.strides == dense.strides || dense.numel <= 1) return offsets;
  std::vector<int64_t> places;
  for_each_offset(dense.sizes, dense.strides, 0, [&](int64_t at) { places.push_back(at); });
  offsets.resize(places.size());
  const int64_t* next = places.data();
  for_each_offset(dense.sizes, layout.strides, 0, [&](int64_t at) { offsets[*next++] = at; });
  return offsets;
}

class LaneRun {
 public:
  LaneRun(const PathTree& tree, int64_t group_size, std::span<const LaneArray> inputs,
          const Destination& destination)
      : tree_(tree),
        inputs_(inputs),
        destination_(destination),
        frames_(group_size * tree.frame_bytes()) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      shared_.push_back(inputs[i].stride == 0 && inputs[i].table == nullptr);
      offsets_.push_back(offsets_in(*inputs[i].first.layout, *tree.root().path().inputs[i]));
    }
  }

  bool run(int64_t begin, int64_t end) {
    first_ = begin;
    std::vector<int64_t> lanes(end - begin);
    std::iota(lanes.begin(), lanes.end(), begin);
    return visit(tree_.root(), lanes);
  }

 private:
  // One node's calls, while they pass through it.
  struct Visit {
    const TreeNode& node;
    std::span<const LaneArray> outputs;          // at a leaf
    std::vector<std::vector<int64_t>> children;  // the lanes that go on to each
  };

  bool visit(const TreeNode& node, Lanes lanes) {
    Visit here{node, {}, std::vector<std::vector<int64_t>>(node.children.size())};
    if (node.children.empty()) here.outputs = destination_(node.path());
    while (!lanes.empty()) {
      const int64_t size = node.segment->block_size(std::ssize(lanes));
      const Lanes block = lanes.first(std::min(size, std::ssize(lanes)));
      if (!run_block(here, block, size)) return false;
      lanes = lanes.subspan(block.size());
    }
    for (size_t i = 0; i < node.children.size(); ++i) {
      if (!here.children[i].empty() && !visit(node.children[i], here.children[i])) return false;
    }
    return true;
  }

  bool run_block(Visit& here, Lanes lanes, int64_t size) {
    const TreeNode& node = here.node;
    const plan::Program& program = node.segment->program(size, shared_);
    const pool::Buffer arena(program.arena_bytes);
    std::deque<pool::Buffer> packed;
    std::vector<std::byte*> bases = {arena.data(), nullptr};
    for (const FrameSlot& operand : node.operands) {
      const bool is_input = operand.start == FrameSlot::kInput;
      const int64_t count = is_input && shared_[operand.buffer] ? 1 : size;
      if (count == 1 && (!is_input || offsets_[operand.buffer].empty())) {
        bases.push_back(start_of(operand, lanes[0]));
      } else {
        bases.push_back(packed.emplace_back(count * node.path().bytes(operand.buffer)).data());
        pack(node.path(), operand, lanes, count, bases.back());
      }
    }
    if (exec::run(program, bases)) return false;
    const size_t each = program.kept.size() / size;
    for (size_t i = 0; i < lanes.size(); ++i) {
      const std::span<const plan::Location> kept(program.kept.data() + i * each, each);
      if (!deliver(here, lanes[i], arena.data(), kept)) return false;
    }
    return true;
  }

  std::byte* start_of(const FrameSlot& slot, int64_t lane) const {
    if (slot.start == FrameSlot::kInput) return inputs_[slot.buffer][lane].data;
    return frames_.data() + (lane - first_) * tree_.frame_bytes() + slot.start;
  }

  void pack(const Path& path, const FrameSlot& slot, Lanes lanes, int64_t count,
            std::byte* to) const {
    const TraceBuffer& buffer = path.trace.buffers[slot.buffer];
    const bool is_strided = slot.start == FrameSlot::kInput && !offsets_[slot.buffer].empty();
    for (int64_t i = 0; i < count; ++i, to += path.bytes(slot.buffer)) {
      const std::byte* from = start_of(slot, lanes[std::min(i, std::ssize(lanes) - 1)]);
      if (is_strided) {
        const int64_t* offsets = offsets_[slot.buffer].data();
        copy(buffer.dtype, to, 1, from, buffer.size, [&](int64_t k) { return offsets[k]; });
      } else {
        copy(buffer.dtype, to, 1, from, 1, buffer.size);
      }
    }
  }

  // Stores what a lane has computed and, at a branch, sends it on its way.
  bool deliver(Visit& here, int64_t lane, const std::byte* arena,
               std::span<const plan::Location> kept) {
    const TreeNode& node = here.node;
    const Path& path = node.path();
    const auto fetch = [&](Id id, const plan::Location& from, std::byte* to, int64_t stride) {
      const TraceBuffer& buffer = path.trace.buffers[id];
      copy(buffer.dtype, to, stride, arena + from.offset * size_of(buffer.dtype), from.pitch,
           buffer.size);
    };
    for (size_t i = 0; i < here.outputs.size(); ++i) {
      const Array output = here.outputs[i][lane];
      fetch(path.outputs[i], kept[i], output.data, output.layout->strides[0]);
    }
    if (node.children.empty()) return true;
    for (size_t i = 0; i < node.results.size(); ++i) {
      fetch(node.results[i].buffer, kept[i], start_of(node.results[i], lane), 1);
    }
    const Id expected =
        path.accesses(path.trace.instructions[node.segment->stretch().end])[1].buffer;
    compared_.resize(path.bytes(expected));
    fetch(expected, kept.back(), compared_.data(), 1);
    for (size_t i = 0; i < node.children.size(); ++i) {
      if (!std::ranges::equal(compared_, node.children[i].condition)) continue;
      here.children[i].push_back(lane);
      return true;
    }
    return false;
  }

  const PathTree& tree_;
  std::span<const LaneArray> inputs_;
  const Destination& destination_;
  std::vector<bool> shared_;
  std::vector<std::vector<int64_t>> offsets_;
  pool::Buffer frames_;
  int64_t first_ = 0;  // the lane that has the first frame
  std::vector<std::byte> compared_;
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
