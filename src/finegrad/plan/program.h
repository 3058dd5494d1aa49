// A plan's steps with every address worked out: all that an executor needs.
//
// Memory is reached through numbered bases: the arena, which belongs to one run; the program's
// constants; then the caller's inputs; then the outputs.
#pragma once

#include <deque>
#include <string>
#include <variant>
#include <vector>

#include "finegrad/kernels/matmul.h"
#include "finegrad/kernels/rows.h"
#include "finegrad/trace/trace.h"

namespace finegrad::plan {

using kernels::Axis;

inline constexpr Id kArena = 0;
inline constexpr Id kConstants = 1;
inline constexpr Id kFirstInput = 2;

// The most elements in a tile: a few such rows stay in the L1 cache together.
inline constexpr int64_t kTile = 1024;
// Scratch for one tile of any dtype. The odd size keeps slots out of each other's cache sets.
inline constexpr int64_t kSlotBytes = kTile * 8 + 320;

// Element i of a value is `offset + i * pitch` elements from its base. A pitch above 1 leaves room
// for the other lanes of the step that made it.
struct Location {
  Id base = kArena;
  int64_t offset = 0;
  int64_t pitch = 1;
};

struct Address {
  Id base = kArena;
  int64_t bytes = 0;
};

inline int64_t position(const Axis& axis, int64_t i) {
  return axis.table != nullptr ? axis.table[i] : i * axis.stride;
}

// An operand of a loop, across lanes and elements.
struct Stream {
  Address start;
  DType dtype;
  Axis rows, columns;
  std::vector<Axis> outer;
};

// One action on a tile. Slots are pointers: first to each stream's tile in memory, then to scratch.
struct TileOp {
  enum class Code : uint8_t {
    Apply,        // out = kernel(x, y, z)
    Load,         // out = stream x, moved on by the offsets in y times `scale` if `shifted`
    Store,        // stream out, moved on likewise, meets x by `write`
    MultiplyAdd,  // stream out += stream x * stream y
    Index,        // out = offsets of the int64 indices in x
    Check,        // x has the bits of y
  };

  Code code;
  DType dtype;
  Write write = Write::Store;
  uint8_t uniform = 0;  // for Apply: which operands are one element
  bool shifted = false;
  bool shift_by_row = false;  // y has one offset for each row, not for each element
  uint16_t out = 0, x = 0, y = 0, z = 0;
  kernels::MapKernel kernel = nullptr;
  int64_t scale = 1;
  Bound bound = {};
};

// Elementwise work, tile by tile. Its dimensions are the outer ones, then rows, then columns.
struct LoopStep {
  std::vector<int64_t> counts;
  int64_t tile_rows = 1, tile_columns = 1;
  int split = -1;  // a dimension that threads may share out
  int64_t work = 0;
  uint16_t scratch_slots = 0;
  std::vector<Stream> streams;
  std::vector<TileOp> ops;
};

// One op on single elements.
struct ScalarOp {
  enum class Code : uint8_t {
    Kernel,
    Move4,
    Move8,
    AddFloat,
    SubFloat,
    MulFloat,
    DivFloat,
    AddDouble,
    SubDouble,
    MulDouble,
    DivDouble,
  };
  struct Cell {
    uint32_t base, bytes;
  };

  Code code;
  Cell out, x, y, z;
  kernels::MapKernel kernel;
};

// A run of steps too small to pay for a loop each.
struct ScalarStep {
  std::vector<ScalarOp> ops;
};

// A matrix in each lane. One whose sides are tables is packed before use.
struct MatrixStream {
  Address start;
  Axis lanes, rows, columns;
  bool packed = false;
};

// Lanes that share a factor or a sum have been merged into one product.
struct ProductStep {
  DType dtype;
  bool add;
  bool parallel;  // lanes write apart
  MatrixStream out, a, b;
};

struct CallStep {
  struct Argument {
    Address start;
    Axis lanes;
    Layout layout;
    DType dtype;
  };

  std::shared_ptr<const Routine> routine;
  int64_t lanes;
  size_t outputs;
  std::vector<Argument> arguments;
};

struct Step {
  std::variant<LoopStep, ScalarStep, ProductStep, CallStep> work;
  uint32_t place;  // in the user's code
};

// Elements moved between the arena and a small input or output. In the arena, such tensors batch
// with each other and with computed values.
struct Transfer {
  Id base;
  DType dtype;
  int64_t size;
  Location location;
};

struct Program {
  struct Output {
    DType dtype;
    int64_t size;
  };
  // What became of the instructions of one place.
  struct Tally {
    uint32_t place;
    int64_t instructions;
    int64_t batches;
  };

  Program() = default;
  Program(const Program&) = delete;  // axes point into `tables`
  Program& operator=(const Program&) = delete;
  ~Program() = default;

  std::vector<Step> steps;
  int64_t arena_bytes = 0;
  std::vector<std::byte> arena_constants;  // the start of the arena
  std::vector<std::byte> constants;
  std::deque<std::vector<int64_t>> tables;
  std::vector<Transfer> copies_in, copies_out;
  std::vector<Output> outputs;
  std::vector<Location> kept;  // in the arena, once the last step has run
  int64_t scratch_bytes = 0;   // for tiles, on each thread
  int64_t work = 0;
  bool has_effects = false;
  std::vector<Tally> tallies;
};

// The steps, one a line.
std::string describe(const Program& program);

}  // namespace finegrad::plan
