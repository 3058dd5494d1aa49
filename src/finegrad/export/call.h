// A recorded call as a listing that PyTorch can differentiate.
#pragma once

#include "finegrad/export/listing.h"
#include "finegrad/jit/call_plan.h"

namespace finegrad::exporting {

// For a plan recorded under `Passes::portable`. The listing takes the plan's inputs in their own
// shapes, makes its writes to them, and gives its outputs.
//
// If gradients followed the values all through the call, PyTorch differentiates the listing's ops.
Listing export_call(const CallPlan& plan);

// Otherwise those run without a history, and the results get one from the plan's backward, which
// is traced here from a run on `examples`. Nothing if that has no plan.
std::optional<Listing> export_call_with_backward(const CallPlan& plan,
                                                 std::span<const Tensor> examples);

}  // namespace finegrad::exporting
