// The planner's optional passes. Results agree with any of them off.
#pragma once

namespace finegrad {

struct Passes {
  bool regroup = true;  // chains of additions become accumulations
  bool rename = true;   // copies and fixed stores become names for their sources
  bool fuse = true;     // elementwise chains run tile by tile
  bool batch = true;    // like ops run as the lanes of one step
  bool lay_out = true;  // memory is arranged and reused; also `stage_inputs`, `drop_fills`, `peel`

  // Not a pass: traces are `Portable`, and each program keeps its source.
  bool portable = false;
};

}  // namespace finegrad
