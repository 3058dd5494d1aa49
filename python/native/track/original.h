// What a saved-tensor hook must remember of a tensor, to give backward what it would get without.
//
// Without hooks PyTorch checks a saved tensor's version. It also keeps a node's inputs themselves,
// and so sees a later `h.data = other`, but only the memory of the node's outputs. A hook is not
// told which of the two it has, and an output that it kept would never be freed.
#pragma once

#include <memory>

#include "native/track/support.h"

namespace finegrad::python {

class Original {
 public:
  // `kept` is what the hook keeps: `tensor` itself, or one that shares its version.
  Original(nb::handle tensor, nb::handle kept);

  // What the running node is to read, given the values that were saved. Throws an Error if those
  // were changed in place.
  nb::object unpack(nb::handle saved);

 private:
  class Followed;

  int64_t version_;
  bool is_kept_;
  std::shared_ptr<Followed> followed_;  // null if it is kept, or is not a plain tensor
  std::shared_ptr<Followed> lent_;      // for the saves of a backward that creates a graph
};

}  // namespace finegrad::python
