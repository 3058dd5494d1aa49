// A program as kernel launches, and as the few steps between them that the host's library runs.
#pragma once

#include <optional>
#include <variant>

#include "finegrad/cuda/kernel_text.h"
#include "finegrad/exec/run.h"

namespace finegrad::cuda {

// A product that is large enough for cuBLAS. No stride is negative, and `out` does not overlap.
struct LibraryProduct {
  struct Matrices {
    plan::Address start;
    std::array<int64_t, 3> sizes, strides;  // of lanes, rows and columns
  };

  DType dtype;
  bool add;
  Matrices out, a, b;
};

// The calls of a routine. Each argument's lanes lie end to end in the scratch, each contiguous.
struct LibraryCall {
  const plan::CallStep* call;
  std::vector<int64_t> starts;  // in bytes
  int64_t failure;              // the code to note if it fails
};

// The bases are those of `exec::run`, and then the scratch, whose first int64 is 0 after a run
// unless a check or an index has failed. The program must outlive this.
struct Translation {
  using Launches = std::vector<KernelCall>;
  using Piece = std::variant<Launches, LibraryProduct, LibraryCall>;

  std::string source;
  size_t kernel_count = 0;
  std::vector<Piece> pieces;
  std::vector<std::byte> constants;  // what `plan::kConstants` must hold, with the tables
  int64_t tables_start = 0;          // in bytes
  int64_t scratch_bytes = 0;
  bool can_fail = false;
  bool is_repeatable = true;  // no sum is atomic
};

// `inputs` counts the bases between the constants and the outputs. Throws an Error if a step is
// beyond a kernel's limits.
Translation translate(const plan::Program& program, size_t inputs);

// What a run's first word of scratch says.
std::optional<exec::Miss> miss_of(const plan::Program& program, int64_t status);

}  // namespace finegrad::cuda
