// Decides whether the trace of a reverse sweep that ran a custom backward may be reused.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "finegrad/jit/replay.h"
#include "native/replay/census.h"
#include "native/replay/reason.h"

namespace finegrad::python {

// State can be compared before and after a sweep only if the lines that will run are known. So the
// first sweep that runs the user's code gives a census, and the second a guard.
class BackwardWatch {
 public:
  // `functions` are the subclasses of torch.autograd.Function that the forward pass can reach.
  explicit BackwardWatch(const std::vector<nb::object>& functions);

  // Runs the sweep. Empty if its trace must not be reused.
  Guard watch(const std::function<void()>& sweep);

  // Why the last sweep got no guard; null if it got one.
  const Reason& refusal() const { return refusal_; }

 private:
  Guard refuse(Reason reason);

  nb::tuple functions_;
  std::shared_ptr<const Census> census_;
  Reason refusal_;
};

}  // namespace finegrad::python
