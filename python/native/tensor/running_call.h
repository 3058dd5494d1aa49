// What tensors and ops ask of the call that they run in. The folder `call` defines these.
#pragma once

#include <utility>

#include "finegrad/trace/tracing.h"
#include "native/tensor/native_tensor.h"

namespace finegrad::python {

// Arguments as vectorcall passes them. A method's `self` is the first.
struct Arguments {
  PyObject* const* values;
  size_t count;        // of positional ones; the values of keywords follow
  PyObject* keywords;  // a tuple of names, or null
};

struct State;

// The call that this thread's ops run in. Null also while that call is passive or suspended.
extern constinit thread_local State* active;

// In this scope the doors lead to PyTorch, and nothing is traced.
class Shut {
 public:
  Shut() : paused_(std::exchange(active, nullptr)) {}
  Shut(const Shut&) = delete;
  Shut& operator=(const Shut&) = delete;
  ~Shut() { active = paused_; }

  bool was_active() const { return paused_ != nullptr; }

 private:
  State* paused_;
  Untraced untraced_;
};

// The tensor in a native object or a torch.Tensor. Null for anything else, and for a tensor that
// finegrad cannot hold.
const Tensor* tensor_of(PyObject* object);

// Whether it is a native object or a torch.Tensor.
bool is_tensor(PyObject* object);

// Runs `function` in PyTorch as one node of the tape, with its aliasing and its writes in place. It
// may end the `value` of every native object, so no pointer from `tensor_of` survives it.
nb::object fall_back(PyObject* function, const Arguments& arguments);

// Lists a new native object with the current call.
void enlist(NativeTensor* object);

// While tracing, tells the trace where in Python the next ops come from.
void mark_site();

}  // namespace finegrad::python
