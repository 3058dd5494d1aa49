// A 2-d convolution and its two gradients on row-major memory.
#pragma once

#include <array>

#include "finegrad/tensor/dims.h"
#include "finegrad/tensor/dtype.h"

namespace finegrad {

// A convolution ties three arrays together, and each is bilinear in the other two: the output in
// the input and the weight, and the gradient of either in the other and the output's gradient.
struct Convolution {
  enum Part : uint8_t { kInput, kWeight, kOutput };

  // [batch, in, height, width], [out, in, height, width] and [batch, out, height, width].
  std::array<Dims, 3> shapes;
  Dims stride;
  Dims padding;

  // In the units of `kernels::threads_for`.
  int64_t work() const;
  // Fills `data[wanted]`, which holds zeros, from the other two. Float32 runs on oneDNN.
  void compute(Part wanted, DType dtype, const std::array<void*, 3>& data) const;
};

}  // namespace finegrad
