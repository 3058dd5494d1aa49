// Elementwise work over nested dimensions: the one form from which every kernel is written.
//
// Reading order: `translate` restates a program's loops, copies and small products as nests;
// `share` gives a nest's positions to threads; `kernel_text` and `prelude` write the CUDA C++;
// `compiler` and `driver` load NVIDIA's libraries; `loaded_program` captures and launches graphs.
#pragma once

#include <deque>
#include <vector>

#include "finegrad/plan/program.h"

namespace finegrad::cuda {

using kernels::Axis;
using Tables = std::deque<std::vector<int64_t>>;

// Of an operand that is the same all along a dimension.
inline constexpr Axis kStill = {1, 0, nullptr};

struct Dimension {
  int64_t count;
  std::vector<Axis> axes;  // for each operand
};

struct Nest {
  // As a `plan::Stream`: the formula's results, its inputs, then the shifts.
  struct Operand {
    plan::Address start;
    DType dtype;
    Id shift = kNoId;
    int64_t shift_scale = 1;
  };

  plan::Formula formula;
  Write write = Write::Store;  // of the first result
  std::vector<Operand> operands;
  std::vector<Dimension> dimensions;  // stores that meet happen in row-major order
  bool starts_afresh = false;         // a sum ignores what its element held; only sums meet then
};

inline int64_t positions_of(std::span<const Dimension> dimensions) {
  int64_t count = 1;
  for (const Dimension& dimension : dimensions) count *= dimension.count;
  return count;
}

// One launch over a nest. No thread waits for another, so they may run in any order.
struct Launch {
  // Which positions of `serial` a thread takes.
  enum class Turns : uint8_t {
    All,
    Chunk,  // every nth, from its index in the dimension `chooser`, which has n
    Group,  // those in `order` from `starts[i]` to `starts[i + 1]`, for its index i in `chooser`
  };
  // How the first result reaches memory. All but the first are for shifted ones.
  enum class Landing : uint8_t {
    Owned,   // a thread owns its element, and writes it once
    InTurn,  // there is one thread
    Atomic,  // a sum
    // These three launches store the last of the values that meet.
    Unclaim,
    Claim,
    IfClaimed,
  };

  Nest nest;  // a thread for each position of its dimensions
  std::vector<Dimension> serial = {};
  Landing landing = Landing::Owned;
  Turns turns = Turns::All;
  size_t chooser = 0;
  const int64_t* starts = nullptr;
  const int64_t* order = nullptr;
  plan::Address claims = {};  // an int for each element of the first result's base
};

}  // namespace finegrad::cuda
