// What a call tells the tools that watch it. The folder `track` defines these.
#pragma once

#include <nanobind/nanobind.h>

#include "finegrad/tensor/view.h"

namespace finegrad::python {

namespace nb = nanobind;

// Tracking and offloading watch PyTorch through hooks that do not change what a function computes,
// so a decorated one may run natively under them. This counts those that are installed.
extern constinit int bystanders;

// Whether `hooks`, as PyTorch gives its innermost saved-tensor hooks, are a bystander's.
bool is_bystander(nb::handle hooks);

// These take the bystanders out of PyTorch for the length of a call, whose own use of PyTorch is no
// part of the user's program, and let a tracker observe the engine instead. They are needed only if
// there are any.
void dismiss_bystanders(const void* call);
void recall_bystanders(const void* call) noexcept;

// The same for a scope in which the engine runs outside any call.
class Shown {
 public:
  Shown() {
    if (bystanders != 0) dismiss_bystanders(this);
  }
  Shown(const Shown&) = delete;
  Shown& operator=(const Shown&) = delete;
  ~Shown() {
    if (bystanders != 0) recall_bystanders(this);
  }
};

// Under an observer, a torch tensor has been made on the memory of `view`.
void note_export(nb::handle tensor, const View& view);

}  // namespace finegrad::python
