// The swap of the C function in which every `Function.apply` ends.
#pragma once

#include <Python.h>

namespace finegrad::python {

void load_apply_door();

// While one lives, `apply` leads to finegrad under any alias, whenever that was made.
class ApplyDoor {
 public:
  ApplyDoor();
  ApplyDoor(const ApplyDoor&) = delete;
  ApplyDoor& operator=(const ApplyDoor&) = delete;
  ~ApplyDoor();
};

// Behind a door, the class whose `apply` the running frame has called for PyTorch's own tensors.
// Null if there is none.
PyTypeObject* function_being_applied();

}  // namespace finegrad::python
