// The walk: from a function and its arguments to all the state that the lines of a census can
// reach.
#pragma once

#include <span>
#include <unordered_set>
#include <vector>

#include "native/replay/state_guard.h"

namespace finegrad::python {

// Distinct objects, of which a guard expects the same types at each call.
struct WalkRoot {
  nb::handle object;
  const char* name;
  nb::handle item_names = {};  // of a tuple's items, for messages
};

struct Survey {
  // Why that state cannot be guarded. If there is a reason, the rest is incomplete.
  Reason refusal;
  StateGuard guard;
  Bindings bindings;
  std::vector<int32_t> tensors;        // among the bindings
  std::vector<nb::object> generators;  // of PyTorch's random numbers
  std::vector<nb::object> functions;   // subclasses of torch.autograd.Function
  std::unordered_set<PyObject*> reached_code;

  // A reason if user code ran that the walk did not reach, since its state is then not guarded.
  Reason find_unreached(const Census& census) const;
};

// A walk `within_call` is for a region, and takes native tensors as it does torch tensors.
Survey walk(const Census& census, std::span<const WalkRoot> roots, bool within_call = false);

}  // namespace finegrad::python
