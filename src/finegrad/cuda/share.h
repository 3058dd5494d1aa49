// Gives a nest's positions to threads, so that writes which meet still give the program's result.
#pragma once

#include <functional>

#include "finegrad/cuda/nest.h"

namespace finegrad::cuda {

// What sharing may ask of the translation that it is part of.
struct Workspace {
  Tables& tables;
  std::function<plan::Address(int64_t bytes)> scratch;
  std::function<int64_t(Id base)> bytes_of;  // a base that the program writes
};

// The launches that do the nest's work, in order.
std::vector<Launch> share(Nest nest, const Workspace& workspace);

// Whether no two positions are the same element of the first operand.
bool writes_apart(std::span<const Dimension> dimensions);

}  // namespace finegrad::cuda
