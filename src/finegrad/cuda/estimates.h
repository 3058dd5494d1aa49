// Rough times of a program's run in each place, in microseconds, by which a plan chooses one.
#pragma once

#include "finegrad/plan/program.h"

namespace finegrad::cuda {

struct Estimates {
  double on_host;  // with the transfers
  double as_kernels;
  double as_module;
};

// `bytes_moved` is the size of the inputs and the outputs.
Estimates estimate(const plan::Program& program, int64_t bytes_moved);

}  // namespace finegrad::cuda
