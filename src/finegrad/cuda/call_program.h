// The calls of a routine as a program of their own, which a host can export to its library.
#pragma once

#include "finegrad/plan/program.h"

namespace finegrad::cuda {

// It is portable, and its inputs and outputs lie as those of a `LibraryCall`.
std::shared_ptr<const plan::Program> program_of(const plan::CallStep& step);

}  // namespace finegrad::cuda
