// Zeros in place of missing gradients, so that one backward plan serves calls whose paths reach
// different inputs.
//
// Built-in derivatives are linear in their gradients, so such zeros can change a sweep's result in
// only two ways: a gradient that should be missing is all zeros, or a zero meets an infinite slope
// and leaves a NaN. Both show in the result.
#pragma once

#include <span>

#include "finegrad/tape/tensor.h"

namespace finegrad {

// Allows or forbids padding on this thread until the end of a scope.
class Padding {
 public:
  explicit Padding(bool allowed);
  Padding(const Padding&) = delete;
  Padding& operator=(const Padding&) = delete;
  ~Padding();

  // Whether the caller may pad. If so, it is taken to do that.
  static bool request();

  // Whether these results of a sweep are surely those of one without padding. A trace checks it.
  bool left_no_mark(std::span<const Tensor> gradients) const;

 private:
  Padding* outer_;
  bool allowed_;
  bool used_ = false;
};

}  // namespace finegrad
