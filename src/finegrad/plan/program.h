// A plan's steps with every address worked out: all that an executor needs.
//
// Memory is reached through numbered bases: the arena, which belongs to one run; the program's
// constants; then the caller's inputs; then the outputs. The turns of a loop differ only in where
// their operands start, so their steps share one `Loop` or `Product`, which stays in the cache.
#pragma once

#include <array>
#include <deque>
#include <string>
#include <variant>
#include <vector>

#include "finegrad/kernels/matmul.h"
#include "finegrad/kernels/row_arithmetic.h"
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

// Elementwise work on inputs of one shape. Terms and results name an input by its position, and a
// term by its position after the inputs.
struct Formula {
  struct Term {
    Kind kind;  // Map, Index or Check
    Op op;
    DType from, to;
    Id bound;
    std::array<Id, 3> arguments;  // kNoId where there is none

    bool operator==(const Term& other) const = default;
  };

  Id inputs = 0;
  std::vector<Term> terms;
  std::vector<Id> results;  // one for each output

  bool operator==(const Formula& other) const = default;
};

// An operand of a loop, across lanes and elements.
struct Stream {
  DType dtype;
  Axis rows, columns;
  std::vector<Axis> outer;
  // The stream whose int64 at each position, times `shift_scale`, moves this one on.
  Id shift = kNoId;
  int64_t shift_scale = 1;
};

// One action on a tile. Slots are pointers: first to each stream's tile in memory, then to scratch.
struct TileOp {
  enum class Code : uint8_t {
    Apply,   // out = kernel(x, y, z)
    ByRows,  // row_kernel(out, x, y, z)
    Load,    // out = stream x, moved on by the offsets in y times `scale` if `shifted`
    Store,   // stream out, moved on likewise, meets x by `write`
    Index,   // out = offsets of the int64 indices in x
    Check,   // x has the bits of y
  };

  Code code;
  DType dtype;
  Write write = Write::Store;
  uint8_t uniform = 0;  // for Apply: which operands are one element
  uint8_t tabled = 0;   // for ByRows: which of `rows` cover their whole stream, not one tile
  bool shifted = false;
  bool shift_by_row = false;  // y has one offset for each row, not for each element
  uint16_t out = 0, x = 0, y = 0, z = 0;
  kernels::MapKernel kernel = nullptr;
  kernels::RowKernel row_kernel = nullptr;
  std::array<const int64_t*, 4> rows = {};  // where those of out, x, y and z start
  int64_t scale = 1;
  Bound bound = {};
};

// Elementwise work, tile by tile. Its dimensions are the outer ones, then rows, then columns.
struct Loop {
  std::vector<int64_t> counts;
  int64_t tile_rows = 1, tile_columns = 1;
  bool one_tile = false;
  int split = -1;  // a dimension that threads may share out
  int64_t work = 0;
  uint16_t scratch_slots = 0;
  std::vector<Stream> streams;
  std::vector<TileOp> ops;
  // What `ops` work out, for executors that write their own code. The streams are the formula's
  // results, its inputs, then the shifts. Stores that meet happen in row-major order.
  Id formula = kNoId;
  Write write = Write::Store;  // of the first result
};

struct LoopStep {
  const Loop* loop;
  size_t starts;  // in `Program::starts`, one for each stream
};

// One op on single elements. Arithmetic also leaves its result in a register, from which the next
// op can take it: along a chain, no op waits for memory.
struct ScalarOp {
  enum class Action : uint8_t {
    Move,
    Neg,
    Add,
    Sub,
    Mul,
    Div,
    AddProduct,  // z + x * y
    SubProduct,  // z - x * y
    Where,       // z ? x : y
    Kernel,      // op(x, y, z)
  };
  enum Role : uint8_t { kOut, kX, kY, kZ };

  // `wide` is for elements of 8 bytes. `held` is the operand in the register, or kOut for none.
  static constexpr uint8_t code_of(Action action, bool wide, Role held) {
    return static_cast<int>(action) * 8 + (wide ? 4 : 0) + held;
  }

  uint8_t code;
  Op op;
  DType to, from;
  std::array<uint8_t, 4> bases;  // by role
  std::array<uint32_t, 4> bytes;
};

// A run of steps too small to pay for a loop each.
struct ScalarStep {
  size_t begin, end;  // in `Program::scalar_ops`
};

// A matrix in each lane. One whose sides are tables is packed before use.
struct MatrixStream {
  Axis lanes, rows, columns;
  bool packed = false;
};

// Lanes that share a factor or a sum have been merged into one product.
struct Product {
  DType dtype;
  bool add;
  bool parallel;  // lanes write apart
  MatrixStream out, a, b;
};

struct ProductStep {
  const Product* product;
  size_t starts;  // in `Program::starts`: of out, a and b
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

struct Source;
struct Usage;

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
  Program(const Program&) = delete;  // its parts point into each other
  Program& operator=(const Program&) = delete;
  ~Program() = default;

  std::vector<Step> steps;
  std::vector<Address> starts;
  std::vector<ScalarOp> scalar_ops;
  std::deque<Loop> loops;
  std::vector<Formula> formulas;
  std::vector<Bound> bounds;
  std::deque<Product> products;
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
  std::shared_ptr<const Usage> usage;
  std::shared_ptr<const Source> source;  // only under `Passes::portable`
};

// The steps, one a line.
std::string describe(const Program& program);

}  // namespace finegrad::plan
