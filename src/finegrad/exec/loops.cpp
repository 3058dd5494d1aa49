#include <atomic>
#include <cstring>

#include "finegrad/exec/steps.h"
#include "finegrad/kernels/multiply_add.h"
#include "finegrad/kernels/threads.h"
#include "finegrad/tensor/pool.h"

namespace finegrad::exec {
namespace {

using plan::Axis;
using plan::TileOp;

// A group has at most 48 tasks of 3 operands, each with a shift and room in scratch.
constexpr size_t kMostSlots = 512;

// One thread's walk over its share of a step's tiles.
class Walker {
 public:
  Walker(const plan::LoopStep& step, const Memory& memory, std::byte* scratch)
      : step_(step), offsets_(reinterpret_cast<int64_t*>(scratch)) {
    const size_t streams = step.streams.size();
    for (size_t i = 0; i < streams; ++i) corners_[i] = memory.at(step.streams[i].start);
    for (size_t i = 0; i < step.scratch_slots; ++i)
      slots_[streams + i] = scratch + (i + 1) * plan::kSlotBytes;
  }

  // Covers [begin, end) of dimension `split`, and all of the others.
  Outcome walk(int split, int64_t begin, int64_t end, size_t dim = 0) {
    const auto range = [&](size_t of) {
      return static_cast<int>(of) == split ? std::pair(begin, end)
                                           : std::pair(int64_t{0}, step_.counts[of]);
    };
    const auto [first, last] = range(dim);
    if (dim + 2 < step_.counts.size()) {
      for (int64_t i = first; i < last; ++i) {
        move_corners(dim, i, 1);
        const Outcome outcome = walk(split, begin, end, dim + 1);
        move_corners(dim, i, -1);
        if (outcome != Outcome::Done) return outcome;
      }
      return Outcome::Done;
    }
    const auto [first_column, last_column] = range(dim + 1);
    for (row_ = first; row_ < last; row_ += step_.tile_rows) {
      rows_ = std::min(step_.tile_rows, last - row_);
      for (column_ = first_column; column_ < last_column; column_ += step_.tile_columns) {
        columns_ = std::min(step_.tile_columns, last_column - column_);
        if (const Outcome outcome = run_tile(); outcome != Outcome::Done) return outcome;
      }
    }
    return Outcome::Done;
  }

 private:
  // A stream's part in the current tile.
  struct Patch {
    std::byte* base;
    Axis rows, columns;
  };

  void move_corners(size_t dim, int64_t index, int64_t sign) {
    for (size_t i = 0; i < step_.streams.size(); ++i) {
      const plan::Stream& stream = step_.streams[i];
      corners_[i] += sign * plan::position(stream.outer[dim], index) * size_of(stream.dtype);
    }
  }

  Patch patch(size_t index) const {
    const plan::Stream& stream = step_.streams[index];
    const auto part = [](const Axis& axis, int64_t from, int64_t count) {
      return Axis{count, axis.stride, axis.table == nullptr ? nullptr : axis.table + from};
    };
    // A table has stride 0, and its entries are from the corner.
    const int64_t skipped = row_ * stream.rows.stride + column_ * stream.columns.stride;
    return {corners_[index] + skipped * size_of(stream.dtype), part(stream.rows, row_, rows_),
            part(stream.columns, column_, columns_)};
  }

  kernels::Rows rows_of(size_t index) const {
    const Patch part = patch(index);
    return {part.base, part.rows, part.columns.stride};
  }

  Patch shifted_patch(size_t index, const TileOp& op) const {
    const Patch fixed = patch(index);
    if (op.shift_by_row) {
      const Patch shifts = patch(op.y);
      const auto* amounts = reinterpret_cast<const int64_t*>(shifts.base);
      for (int64_t r = 0; r < rows_; ++r) {
        offsets_[r] =
            plan::position(fixed.rows, r) + amounts[plan::position(shifts.rows, r)] * op.scale;
      }
      return {fixed.base, {rows_, 0, offsets_}, fixed.columns};
    }
    const auto* amounts = reinterpret_cast<const int64_t*>(slots_[op.y]);
    int64_t* next = offsets_;
    for (int64_t r = 0; r < rows_; ++r) {
      const int64_t row = plan::position(fixed.rows, r);
      for (int64_t c = 0; c < columns_; ++c)
        *next++ = row + plan::position(fixed.columns, c) + *amounts++ * op.scale;
    }
    return {fixed.base, {1, 0, nullptr}, {rows_ * columns_, 0, offsets_}};
  }

  bool resolve_indices(const TileOp& op, int64_t count) const {
    const auto* indices = reinterpret_cast<const int64_t*>(slots_[op.x]);
    auto* offsets = reinterpret_cast<int64_t*>(slots_[op.out]);
    const Bound bound = op.bound;
    const int64_t wrap = bound.wraps ? bound.size : 0;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t index = indices[i] < 0 ? indices[i] + wrap : indices[i];
      if (static_cast<uint64_t>(index) >= static_cast<uint64_t>(bound.size)) return false;
      offsets[i] = index * bound.stride;
    }
    return true;
  }

  Outcome run_tile() {
    std::byte** slot = slots_;
    std::byte* const* corner = corners_;
    for (const plan::Stream& stream : step_.streams) {
      const int64_t at =
          plan::position(stream.rows, row_) + plan::position(stream.columns, column_);
      *slot++ = *corner++ + at * size_of(stream.dtype);
    }
    const int64_t count = rows_ * columns_;
    for (const TileOp& op : step_.ops) {
      const auto dtype = static_cast<int>(op.dtype);
      if (op.code == TileOp::Code::Apply) {
        op.kernel(slots_[op.out], slots_[op.x], slots_[op.y], slots_[op.z], count, op.uniform);
      } else if (op.code == TileOp::Code::Load) {
        const Patch from = op.shifted ? shifted_patch(op.x, op) : patch(op.x);
        kernels::active.load[dtype](slots_[op.out], from.base, from.rows, from.columns);
      } else if (op.code == TileOp::Code::Store) {
        const Patch to = op.shifted ? shifted_patch(op.out, op) : patch(op.out);
        kernels::active.store[static_cast<int>(op.write)][dtype](to.base, slots_[op.x], to.rows,
                                                                 to.columns);
      } else if (op.code == TileOp::Code::MultiplyAdd) {
        kernels::multiply_add[dtype](rows_of(op.out), rows_of(op.x), rows_of(op.y), columns_);
      } else if (op.code == TileOp::Code::Index) {
        if (!resolve_indices(op, count)) return Outcome::IndexOutOfRange;
      } else if (std::memcmp(slots_[op.x], slots_[op.y], count * size_of(op.dtype)) != 0) {
        return Outcome::ValueDiffers;
      }
    }
    return Outcome::Done;
  }

  const plan::LoopStep& step_;
  int64_t* offsets_;
  int64_t row_ = 0, column_ = 0, rows_ = 0, columns_ = 0;
  std::byte* corners_[kMostSlots];  // where each stream's rows and columns start
  std::byte* slots_[kMostSlots];
};

}  // namespace

Outcome run_step(const plan::LoopStep& step, const Memory& memory) {
  const int threads = step.split < 0 ? 1 : kernels::threads_for(step.work);
  if (threads == 1) return Walker(step, memory, memory.scratch).walk(-1, 0, 0);

  // Threads share out whole tiles, so the result does not depend on how many there are.
  const size_t inward = step.counts.size() - step.split;
  const int64_t grain = inward == 1 ? step.tile_columns : inward == 2 ? step.tile_rows : 1;
  const int64_t count = step.counts[step.split];
  std::atomic<Outcome> outcome = Outcome::Done;
  kernels::parallel_for((count + grain - 1) / grain, threads, [&](int64_t begin, int64_t end) {
    const pool::Buffer scratch(memory.scratch_bytes);
    const Outcome own = Walker(step, memory, scratch.data())
                            .walk(step.split, begin * grain, std::min(end * grain, count));
    if (own != Outcome::Done) outcome = own;
  });
  return outcome;
}

}  // namespace finegrad::exec
