// Running counts of the work that bodies do, by which a runner judges whether finegrad helps.
#pragma once

#include <cstdint>

namespace finegrad::python {

struct Tally {
  int64_t objects = 0;               // native tensors made, which is about one for each op
  int64_t fallback_elements = 0;     // in the operands of ops that PyTorch ran
  int64_t transferred_elements = 0;  // from a device, for a body
};

// A call that makes this many has a loop.
inline constexpr int64_t kOpsOfALoop = 256;

// The GIL guards it. Calls that overlap in time see each other's counts.
inline constinit Tally tally = {};

}  // namespace finegrad::python
