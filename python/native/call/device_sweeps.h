// What a backward pass asks of plans that ran on a device. The folder `cuda` defines these.
#pragma once

#include <optional>
#include <span>

#include "finegrad/ops/function.h"

namespace finegrad::python {

// As `leaf_gradients`, if a plan on the device made the outputs and has one for this sweep.
// Otherwise nothing, and what a sweep on the host will read has been fetched.
std::optional<Tensors> differentiate_on_device(std::span<const Tensor> outputs,
                                               std::span<const Ref<Node>> leaves,
                                               std::span<const Tensor> seeds);
void fetch_for_sweep(std::span<const Tensor> outputs, std::span<const Tensor> seeds = {});

}  // namespace finegrad::python
