// A trace: the memory instructions that one call ran, in order. It knows nothing of gradients; a
// reverse sweep is traced like any other code.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "finegrad/kernels/op.h"
#include "finegrad/tensor/layout.h"
#include "finegrad/trace/routine.h"

namespace finegrad {

using Id = uint32_t;
inline constexpr Id kNoId = ~Id{0};

// A storage, as the trace knows it.
struct TraceBuffer {
  enum class Origin : uint8_t {
    Result,    // written before it is read
    Zeros,     // starts as zeros
    Constant,  // starts as the bytes of `Trace::constants` from `index` on
    Input,     // starts as input number `index`
  };

  Origin origin;
  DType dtype;
  int64_t size;
  int64_t index;
};

// The elements that an instruction reads or writes. If there is a `shift`, each position moves on
// by the int64 at the same position of that buffer under `shift_layout`, which is known only at
// replay.
struct Access {
  Id buffer = kNoId;
  Id shift = kNoId;
  int64_t offset = 0;
  Layout layout;
  Layout shift_layout;

  bool operator==(const Access& other) const = default;
};

// How an index becomes an offset.
struct Bound {
  int64_t size;
  int64_t stride;
  bool wraps;  // negative indices count from the end

  bool operator==(const Bound& other) const = default;
};

enum class Kind : uint8_t {
  Map,      // out = op(in...), or combined by `write`; all accesses have one shape
  Index,    // out = offset of index `in`, by `Trace::bounds[detail]`; fails if out of range
  Check,    // fails unless its two inputs have the same bits
  Product,  // out = a b, or += under Write::Sum
  Call,     // runs `Trace::routines[detail]`
};

struct Instruction {
  Kind kind = Kind::Map;
  Op op = Op::Copy;
  Write write = Write::Store;
  bool dropped = false;
  uint32_t site = 0;   // tells apart the instructions of one place too
  uint32_t place = 0;  // the place in the user's code
  Id detail = 0;
  Id first = 0;  // in `Trace::accesses`: its outputs, then its inputs
  Id outputs = 0;
  Id inputs = 0;
};

struct Trace {
  std::vector<TraceBuffer> buffers;
  std::vector<Instruction> instructions;
  std::vector<Access> accesses;
  std::vector<std::byte> constants;
  std::vector<Bound> bounds;
  std::vector<std::shared_ptr<const Routine>> routines;

  std::span<Access> all(const Instruction& of) {
    return {accesses.data() + of.first, size_t{of.outputs} + of.inputs};
  }
  std::span<Access> outputs(const Instruction& of) { return all(of).first(of.outputs); }
  std::span<Access> inputs(const Instruction& of) { return all(of).last(of.inputs); }

  // Whether `access` is every element of its buffer, once.
  bool is_whole(const Access& access) const {
    return access.shift == kNoId && access.layout->covers(buffers[access.buffer].size);
  }
};

}  // namespace finegrad
