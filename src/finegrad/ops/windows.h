// Ops over sliding windows of the last one or two dimensions, as in torch.nn.functional. They copy
// every window, which pays only for the small inputs that loops have, so they throw for larger
// ones.
#pragma once

#include "finegrad/tape/tensor.h"

namespace finegrad {

// Each list has a number for every dimension that the window slides along, or one for all.
struct Sliding {
  Dims stride = {1};
  Dims padding = {0};
  Dims dilation = {1};
};

enum class Pooling : uint8_t { Max, Mean };
enum class Border : uint8_t { Reflect, Replicate, Circular };

// `depth` is the number of dimensions that the window slides along. `bias` may be undefined.
Tensor convolution(int depth, const Tensor& x, const Tensor& weight, const Tensor& bias,
                   const Sliding& sliding, int64_t groups = 1);
// Padding counts towards a mean, but not towards a maximum, whose window it may not dilate.
Tensor pool(Pooling how, int depth, const Tensor& x, const Dims& window, const Sliding& sliding);
Tensor adaptive_pool(Pooling how, int depth, const Tensor& x, const Dims& sizes);

// Pads `x` with its own elements. `widths` has a pair for each dimension, starting from the last.
Tensor extend(const Tensor& x, const Dims& widths, Border border);

}  // namespace finegrad
