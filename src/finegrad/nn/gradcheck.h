// Checks a function's backward against finite differences.
#pragma once

#include "finegrad/ops/function.h"

namespace finegrad {

struct GradcheckOptions {
  double eps = 1e-6;
  double atol = 1e-5;
  double rtol = 1e-3;
};

// Compares the whole Jacobian of `f` for those `inputs` that require a gradient, which must be
// float64. Throws an error that names the first entry that differs. `inputs` are left as they are.
void gradcheck(const std::function<Tensor(const Tensors&)>& f, const Tensors& inputs,
               const GradcheckOptions& options = {});

}  // namespace finegrad
