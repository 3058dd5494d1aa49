// An eager tape that a custom backward has rebuilt from its image, to sweep in place of a plan.
#pragma once

#include "finegrad/ops/function.h"

namespace finegrad {

// The node that stands for an input, whose gradient has `layout`. If the sweep creates a graph, it
// leads on to that input's history.
Ref<Node> source_for(const FunctionContext& context, size_t input, const Layout& layout);

struct RebuiltTape {
  Tensors outputs;                 // without values
  std::vector<Ref<Node>> sources;  // for each input; null if the tape does not reach it

  // For each input, its gradient if `context` asks for it. `seeds` has one for each output.
  Tensors sweep(const FunctionContext& context, std::span<const Tensor> seeds) const;
};

}  // namespace finegrad
