// The CUDA C++ that kernels share: a number type, and a function for each row of the op table.
#pragma once

#include <set>
#include <string>

#include "finegrad/kernels/op.h"

namespace finegrad::cuda {

// It includes no header. The function for an op is `op_` and the op's name.
std::string prelude(const std::set<Op>& ops);

}  // namespace finegrad::cuda
