// The routines that factor matrices. They compute in float64, and know no gradient.
#pragma once

#include <memory>

#include "finegrad/trace/routine.h"

namespace finegrad {

enum class Factoring : uint8_t {
  Solve,        // (a, b) -> x
  SolveAgain,   // the same for a matrix that has been accepted before, or its transpose
  Determinant,  // a -> determinant
  SignAndLog,   // a -> the determinant's sign, and the log of its magnitude
  Cholesky,     // a -> lower factor
};

const std::shared_ptr<const Routine>& factoring_routine(Factoring kind);

}  // namespace finegrad
