// Tensors by name, as in a PyTorch state_dict.
#pragma once

#include <map>
#include <string>

#include "finegrad/tape/tensor.h"

namespace finegrad {

using NamedTensors = std::map<std::string, Tensor>;

}  // namespace finegrad
