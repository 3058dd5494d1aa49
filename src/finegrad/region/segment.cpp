// A block's trace is the stretch once for each lane, which the planner batches as it does any loop.
// No block has more than twice the lanes that came for it, so planning costs no more than it would
// for those calls written out.
#include "finegrad/region/segment.h"

#include <algorithm>

#include "finegrad/plan/compile.h"

namespace finegrad::region {
namespace {

using Origin = TraceBuffer::Origin;

// Block sizes are powers of this.
constexpr int64_t kGrowth = 4;
constexpr int64_t kMostLanes = 256;
constexpr int64_t kMostInstructions = 16'384;
// Of a block's typical step. Longer ones gain little, and leave the cache.
constexpr int64_t kMostElements = 4096;

class BlockTrace {
 public:
  BlockTrace(const Segment::Stretch& stretch, const std::vector<Id>& buffers,
             const std::vector<Id>& operands)
      : stretch_(stretch),
        path_(*stretch.path),
        buffers_(buffers),
        operands_(operands),
        ids_(path_.trace.buffers.size(), kNoId) {
    trace.bounds = path_.trace.bounds;
    trace.routines = path_.trace.routines;
    request.first_output = plan::kFirstInput + static_cast<Id>(operands.size());
  }

  void add_lane(int64_t lane, int64_t lanes, const Shared& shared) {
    for (const Id buffer : buffers_) {
      const auto operand = std::ranges::lower_bound(operands_, buffer);
      if (operand == operands_.end() || *operand != buffer) {
        const bool is_fixed = path_.first_write[buffer] >= stretch_.end;
        if (lane == 0 || !is_fixed) ids_[buffer] = declare_own(buffer);
      } else if (const bool once = buffer < shared.size() && shared[buffer] != 0;
                 lane == 0 || !once) {
        ids_[buffer] = declare_operand(operand - operands_.begin(), lane, once || lanes == 1);
      }
    }
    for (Id at = stretch_.begin; at < stretch_.end; ++at) {
      const Instruction& instruction = path_.trace.instructions[at];
      begin(instruction);
      for (const Access& access : path_.accesses(instruction)) add(access);
    }
    for (const Id result : stretch_.results) request.kept.push_back(ids_[result]);
    if (stretch_.end < path_.trace.instructions.size()) keep_compared();
  }

  Trace trace;
  plan::Request request;

 private:
  Id declare(const TraceBuffer& buffer) {
    trace.buffers.push_back(buffer);
    return static_cast<Id>(trace.buffers.size() - 1);
  }

  Id declare_own(Id id) {
    TraceBuffer buffer = path_.trace.buffers[id];
    if (buffer.origin == Origin::Constant) {
      buffer.index = std::ssize(trace.constants);
      const std::span<const std::byte> bytes = path_.constant(id);
      trace.constants.insert(trace.constants.end(), bytes.begin(), bytes.end());
    }
    return declare(buffer);
  }

  Id declare_operand(int64_t position, int64_t lane, bool alone) {
    const TraceBuffer& buffer = path_.trace.buffers[operands_[position]];
    request.inputs.push_back(
        {{plan::kFirstInput + static_cast<Id>(position), lane * buffer.size}, alone});
    return declare({Origin::Input, buffer.dtype, buffer.size, std::ssize(request.inputs) - 1});
  }

  void begin(Instruction instruction) {
    instruction.first = static_cast<Id>(trace.accesses.size());
    trace.instructions.push_back(instruction);
  }

  void add(Access access) {
    access.buffer = ids_[access.buffer];
    if (access.shift != kNoId) access.shift = ids_[access.shift];
    trace.accesses.push_back(std::move(access));
  }

  void keep_compared() {
    const Instruction& check = path_.trace.instructions[stretch_.end];
    const std::span<const Access> pair = path_.accesses(check);
    const TraceBuffer& expected = path_.trace.buffers[pair[1].buffer];
    Access copy = pair[1];
    copy.buffer = declare({Origin::Result, expected.dtype, expected.size, 0});
    begin({.site = check.site, .place = check.place, .outputs = 1, .inputs = 1});
    trace.accesses.push_back(copy);
    add(pair[0]);
    request.kept.push_back(copy.buffer);
  }

  const Segment::Stretch& stretch_;
  const Path& path_;
  const std::vector<Id>& buffers_;
  const std::vector<Id>& operands_;
  std::vector<Id> ids_;  // of the path's buffers, in the lane being added
};

}  // namespace

Segment::Segment(Stretch stretch, const Passes& passes)
    : stretch_(std::move(stretch)), passes_(passes), buffers_(stretch_.results) {
  const Path& path = *stretch_.path;
  const auto name = [&](const Access& access) {
    buffers_.push_back(access.buffer);
    if (access.shift != kNoId) buffers_.push_back(access.shift);
  };
  int64_t elements = 0;
  for (Id at = stretch_.begin; at < stretch_.end; ++at) {
    const std::span<const Access> accesses = path.accesses(path.trace.instructions[at]);
    std::ranges::for_each(accesses, name);
    elements += accesses[0].layout->numel;
  }
  if (stretch_.end < path.trace.instructions.size()) {
    name(path.accesses(path.trace.instructions[stretch_.end])[0]);
  }
  std::ranges::sort(buffers_);
  buffers_.erase(std::unique(buffers_.begin(), buffers_.end()), buffers_.end());
  std::ranges::copy_if(buffers_, std::back_inserter(operands_), [&](Id buffer) {
    return buffer < path.inputs.size() || path.first_write[buffer] < stretch_.begin;
  });

  const int64_t length = std::max<int64_t>(stretch_.end - stretch_.begin, 1);
  const int64_t limit = std::min({kMostLanes, kMostInstructions / length,
                                  kMostElements / std::max<int64_t>(elements / length, 1)});
  while (largest_block_ * kGrowth <= limit) largest_block_ *= kGrowth;
}

int64_t Segment::block_size(int64_t remaining) const {
  int64_t lanes = largest_block_;
  while (lanes > 2 * remaining) lanes /= kGrowth;
  return lanes;
}

Segment::~Segment() {
  for (const Block* block = latest_.load(); block != nullptr;)
    delete std::exchange(block, block->earlier);
}

const plan::Program* Segment::find(const Block* block, int64_t lanes, const Shared& shared) {
  for (; block != nullptr; block = block->earlier) {
    if (block->lanes == lanes && (lanes == 1 || block->shared == shared))
      return block->program.get();
  }
  return nullptr;
}

// Threads that need the same block at once each plan it, and all keep the plan that is done first.
const plan::Program& Segment::program(int64_t lanes, const Shared& shared) const {
  const Block* latest = latest_.load();
  if (const plan::Program* known = find(latest, lanes, shared)) return *known;
  BlockTrace block(stretch_, buffers_, operands_);
  for (int64_t lane = 0; lane < lanes; ++lane) block.add_lane(lane, lanes, shared);
  auto made = std::make_unique<Block>(
      Block{lanes, shared, plan::compile(std::move(block.trace), std::move(block.request), passes_),
            latest});
  while (!latest_.compare_exchange_strong(made->earlier, made.get())) {
    if (const plan::Program* known = find(made->earlier, lanes, shared)) return *known;
  }
  return *made.release()->program;
}

}  // namespace finegrad::region
