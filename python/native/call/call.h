// One call of a decorated function: takes torch tensors in, runs the body on native ones, and hands
// the results to PyTorch's autograd.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "finegrad/tape/tensor.h"
#include "native/ops/ops.h"
#include "native/tensor/running_call.h"

namespace finegrad::python {

class Call {
 public:
  // Becomes this thread's current call, and copies PyTorch's modes into finegrad's.
  Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  // Null outside a call.
  static Call* current();

  // The native object for a torch.Tensor, the same one throughout the call, which owns it. Null if
  // finegrad cannot hold that tensor (dtype, device, rank, layout, subclass).
  NativeTensor* import(PyObject* real);

  // Runs `function` with native arguments and with PyTorch's entry points leading to finegrad. The
  // result may hold native tensors. If the body raises, its writes and leaked tensors are handed to
  // PyTorch before the exception goes on.
  nb::object run(nb::handle function, const Arguments& arguments);

  // Returns `result` with torch tensors for native ones, and does the same for native tensors that
  // the body left elsewhere. Containers are changed in place. Tensors that were written get their
  // new history.
  nb::object finish(nb::object result);

  // Op name to count, of the ops that PyTorch ran.
  nb::dict fallbacks() const;

 private:
  std::unique_ptr<State> state_;
};

bool is_in_plain_modes();

// False on a thread that is in a mode which only PyTorch implements, such as autocast.
inline bool may_run_natively() { return active != nullptr || is_in_plain_modes(); }

// Runs `op` natively, or `function` in PyTorch if `op` is null or these arguments are beyond it.
// Returns a new reference, or null with a Python error set.
PyObject* dispatch(const NativeOp* op, PyObject* function, const Arguments& arguments) noexcept;

// The "file:line" of a site, by its low 32 bits. Empty if it is not known.
std::string describe_site(uint64_t site);

// The original of an object that stands in for one of PyTorch's while a body runs; else `object`.
PyObject* unswapped(PyObject* object) noexcept;

// Gives the native tensor's type every method and property that torch.Tensor now has, patches
// included. Cheap if that class has not changed. The folder `slots` defines it.
void mirror_tensor_members();

// Gives the native tensor's type its `__torch_function__`.
void add_bridge_members(PyTypeObject* type);

void bind_call(nb::module_& module);

}  // namespace finegrad::python
