// Applies a function to every slice along leading dimensions, on all threads, as one node.
#pragma once

#include "finegrad/ops/function.h"

namespace finegrad {

// `inputs` agree in their first `dims` dimensions. `f` gets a slice of each, followed by the whole
// of each of `shared`, and may not write to them. Its results are stacked along the same
// dimensions. The exception of the first slice that throws reaches the caller.
//
// Threads call `f` at the same time. If it, or a custom backward in it, uses another tensor or
// draws random numbers for any slice, that pass runs in turn on this thread instead. To find that
// out, `f` may be started more than once for a slice, and its branches must depend only on its
// arguments. It is kept for a backward that creates a graph.
Tensors map(const std::function<Tensors(const Tensors&)>& f, int dims, const Tensors& inputs,
            const Tensors& shared = {});

// For one input and one result.
Tensor map(const std::function<Tensor(const Tensor&)>& f, int dims, const Tensor& x);

}  // namespace finegrad
