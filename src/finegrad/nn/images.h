// Ops on images of any size, as in torch.nn.functional. An input is [batch, channels, height,
// width], or lacks the batch. Each list has a number for the height and the width, or one for both.
#pragma once

#include "finegrad/tape/tensor.h"

namespace finegrad {

struct ConvOptions {
  Dims stride = {1};
  Dims padding = {0};
};

// `weight` is [out, in, height, width]. `bias` may be undefined.
Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
              const ConvOptions& options = {});

Tensor adaptive_avg_pool2d(const Tensor& x, const Dims& size);

}  // namespace finegrad
