// Runs an elementwise step: walks over its tiles, and applies its ops to each.
#include <atomic>
#include <cstring>

#include "finegrad/exec/steps.h"
#include "finegrad/kernels/threads.h"
#include "finegrad/tensor/pool.h"

namespace finegrad::exec {
namespace {

using plan::Axis;
using plan::TileOp;

// A group has at most 48 tasks of 3 operands, each with a shift and room in scratch.
constexpr size_t kMostSlots = 512;
// A tile's ops run on what is in one core's cache, so this many cost as much as one on an array.
constexpr int64_t kWorkInCache = 4;

// A part of a loop's rows and columns. A stream's slot leaves out what its tables add, except that
// of rows where a tile has only one.
class Tile {
 public:
  Tile(const plan::Loop& loop, std::byte* scratch)
      : rows(loop.tile_rows),
        columns(loop.tile_columns),
        loop_(loop),
        offsets_(reinterpret_cast<int64_t*>(scratch)) {
    std::byte** slot = slots + loop.streams.size();
    for (size_t i = 1; i <= loop.scratch_slots; ++i) *slot++ = scratch + i * plan::kSlotBytes;
  }

  [[gnu::always_inline]] Outcome run() const {
    const int64_t count = rows * columns;
    for (const TileOp& op : loop_.ops) {
      if (op.code == TileOp::Code::Apply) {
        op.kernel(slots[op.out], slots[op.x], slots[op.y], slots[op.z], count, op.uniform);
      } else if (op.code == TileOp::Code::ByRows) {
        const auto of = [&](int role, uint16_t slot) {
          return kernels::Rows{slots[slot], op.rows[role] + (op.tabled >> role & 1) * row};
        };
        op.row_kernel({of(0, op.out), of(1, op.x), of(2, op.y), of(3, op.z)}, rows, columns);
      } else if (const Outcome outcome = move_or_check(op); outcome != Outcome::Done) {
        return outcome;
      }
    }
    return Outcome::Done;
  }

  int64_t row = 0, column = 0, rows, columns;
  std::byte* slots[kMostSlots];

 private:
  struct Patch {
    std::byte* base;
    Axis rows, columns;
  };

  Patch patch(size_t index) const {
    const plan::Stream& stream = loop_.streams[index];
    const auto part = [](const Axis& axis, int64_t from, int64_t count) {
      return Axis{count, axis.stride, axis.table == nullptr ? nullptr : axis.table + from};
    };
    return {slots[index], loop_.tile_rows == 1 ? Axis{1, 0, nullptr} : part(stream.rows, row, rows),
            part(stream.columns, column, columns)};
  }

  Patch shifted_patch(size_t index, const TileOp& op) const {
    const Patch fixed = patch(index);
    const auto* amounts = reinterpret_cast<const int64_t*>(slots[op.y]);
    const int64_t scale = op.scale;
    if (op.shift_by_row) {
      const Axis shifts = patch(op.y).rows;
      for (int64_t r = 0; r < shifts.count; ++r)
        offsets_[r] = fixed.rows[r] + amounts[shifts[r]] * scale;
      return {fixed.base, {rows, 0, offsets_}, fixed.columns};
    }
    int64_t* next = offsets_;
    for (int64_t r = 0; r < fixed.rows.count; ++r) {
      const int64_t start = fixed.rows[r];
      for (int64_t c = 0; c < fixed.columns.count; ++c)
        *next++ = start + fixed.columns[c] + *amounts++ * scale;
    }
    return {fixed.base, {1, 0, nullptr}, {rows * columns, 0, offsets_}};
  }

  bool resolve_indices(const TileOp& op, int64_t count) const {
    const auto* indices = reinterpret_cast<const int64_t*>(slots[op.x]);
    auto* offsets = reinterpret_cast<int64_t*>(slots[op.out]);
    const Bound bound = op.bound;
    const int64_t wrap = bound.wraps ? bound.size : 0;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t index = indices[i] < 0 ? indices[i] + wrap : indices[i];
      if (static_cast<uint64_t>(index) >= static_cast<uint64_t>(bound.size)) return false;
      offsets[i] = index * bound.stride;
    }
    return true;
  }

  Outcome move_or_check(const TileOp& op) const {
    const auto dtype = static_cast<int>(op.dtype);
    if (op.code == TileOp::Code::Load) {
      const Patch from = op.shifted ? shifted_patch(op.x, op) : patch(op.x);
      kernels::active.load[dtype](slots[op.out], from.base, from.rows, from.columns);
    } else if (op.code == TileOp::Code::Store) {
      const Patch to = op.shifted ? shifted_patch(op.out, op) : patch(op.out);
      kernels::active.store[static_cast<int>(op.write)][dtype](to.base, slots[op.x], to.rows,
                                                               to.columns);
    } else if (op.code == TileOp::Code::Index) {
      if (!resolve_indices(op, rows * columns)) return Outcome::IndexOutOfRange;
    } else if (std::memcmp(slots[op.x], slots[op.y], rows * columns * size_of(op.dtype)) != 0) {
      return Outcome::ValueDiffers;
    }
    return Outcome::Done;
  }

  const plan::Loop& loop_;
  int64_t* offsets_;
};

void find_starts(const plan::LoopStep& step, const Memory& memory, std::byte** found) {
  const std::span starts(&memory.program.starts[step.starts], step.loop->streams.size());
  for (const plan::Address& start : starts) *found++ = memory.at(start);
}

// One thread's walk over its share of a step's tiles.
class Walker {
 public:
  Walker(const plan::LoopStep& step, const Memory& memory, std::byte* scratch)
      : loop_(*step.loop), tile_(loop_, scratch) {
    find_starts(step, memory, corners_);
  }

  // Covers [begin, end) of dimension `split`, and all of the others.
  Outcome walk(int split, int64_t begin, int64_t end, size_t dim = 0) {
    const auto range = [&](size_t of) {
      return static_cast<int>(of) == split ? std::pair(begin, end)
                                           : std::pair(int64_t{0}, loop_.counts[of]);
    };
    const auto [first, last] = range(dim);
    if (dim + 2 < loop_.counts.size()) {
      for (int64_t i = first; i < last; ++i) {
        move_corners(dim, i, 1);
        const Outcome outcome = walk(split, begin, end, dim + 1);
        move_corners(dim, i, -1);
        if (outcome != Outcome::Done) return outcome;
      }
      return Outcome::Done;
    }
    const auto [first_column, last_column] = range(dim + 1);
    for (tile_.row = first; tile_.row < last; tile_.row += loop_.tile_rows) {
      tile_.rows = std::min(loop_.tile_rows, last - tile_.row);
      for (tile_.column = first_column; tile_.column < last_column;
           tile_.column += loop_.tile_columns) {
        tile_.columns = std::min(loop_.tile_columns, last_column - tile_.column);
        point_at_tile();
        if (const Outcome outcome = tile_.run(); outcome != Outcome::Done) return outcome;
      }
    }
    return Outcome::Done;
  }

 private:
  void move_corners(size_t dim, int64_t index, int64_t sign) {
    for (size_t i = 0; i < loop_.streams.size(); ++i) {
      const plan::Stream& stream = loop_.streams[i];
      corners_[i] += sign * stream.outer[dim][index] * size_of(stream.dtype);
    }
  }

  // An axis with a table has stride 0.
  void point_at_tile() {
    std::byte** slot = tile_.slots;
    std::byte* const* corner = corners_;
    for (const plan::Stream& stream : loop_.streams) {
      const int64_t row =
          loop_.tile_rows == 1 ? stream.rows[tile_.row] : tile_.row * stream.rows.stride;
      *slot++ = *corner++ + (row + tile_.column * stream.columns.stride) * size_of(stream.dtype);
    }
  }

  const plan::Loop& loop_;
  Tile tile_;
  std::byte* corners_[kMostSlots];  // where each stream's rows and columns start
};

[[gnu::noinline]] Outcome run_tiles(const plan::LoopStep& step, const Memory& memory) {
  const plan::Loop& loop = *step.loop;
  const int threads = loop.split < 0 ? 1 : kernels::threads_for(loop.work / kWorkInCache);
  if (threads == 1) return Walker(step, memory, memory.scratch).walk(-1, 0, 0);

  // Threads share out whole tiles, so the result does not depend on how many there are.
  const size_t inward = loop.counts.size() - loop.split;
  const int64_t grain = inward == 1 ? loop.tile_columns : inward == 2 ? loop.tile_rows : 1;
  const int64_t count = loop.counts[loop.split];
  std::atomic<Outcome> outcome = Outcome::Done;
  kernels::parallel_for((count + grain - 1) / grain, threads, [&](int64_t begin, int64_t end) {
    const pool::Buffer scratch(memory.program.scratch_bytes);
    const Outcome own = Walker(step, memory, scratch.data())
                            .walk(loop.split, begin * grain, std::min(end * grain, count));
    if (own != Outcome::Done) outcome = own;
  });
  return outcome;
}

}  // namespace

Outcome run_step(const plan::LoopStep& step, const Memory& memory) {
  if (!step.loop->one_tile) return run_tiles(step, memory);
  Tile tile(*step.loop, memory.scratch);
  find_starts(step, memory, tile.slots);
  return tile.run();
}

}  // namespace finegrad::exec
