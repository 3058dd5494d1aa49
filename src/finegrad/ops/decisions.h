// Lets a caller hear of each value that leaves a tensor. Code that depends only on its tensors
// runs the same lines whenever those values are the same.
#pragma once

#include "finegrad/tape/tensor.h"

namespace finegrad {

class Decisions {
 public:
  virtual ~Decisions() = default;
  // Before the reader gets them. May throw to stop it.
  virtual void read(const Array& values) = 0;
  // A view is in no trace, but changes the counts of what it views.
  virtual void view(const Storage& storage) = 0;
};

// Null unless someone follows this thread.
extern constinit thread_local Decisions* decisions;

// The one element of `x`, for an op's own shortcut, which changes no result and is not traced.
inline Scalar peek(const Tensor& x) { return Scalar::load(x.view().data(), x.dtype()); }

}  // namespace finegrad
