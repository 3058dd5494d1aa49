// The per-thread settings that every op consults.
#pragma once

#include <utility>

#include "finegrad/tensor/dtype.h"

namespace finegrad {

struct Modes {
  bool grad_enabled = true;
  DType default_float = DType::Float32;  // of factories, and of integers mixed with real numbers
};
extern constinit thread_local Modes modes;

// Turns recording for gradients on or off until the end of a scope.
class GradMode {
 public:
  explicit GradMode(bool enabled) : before_(std::exchange(modes.grad_enabled, enabled)) {}
  GradMode(const GradMode&) = delete;
  GradMode& operator=(const GradMode&) = delete;
  ~GradMode() { modes.grad_enabled = before_; }

 private:
  bool before_;
};

struct NoGrad : GradMode {
  NoGrad() : GradMode(false) {}
};

}  // namespace finegrad
