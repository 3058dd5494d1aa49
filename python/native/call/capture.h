// Takes the history of a call's result in the place of PyTorch's autograd, for split passes.
#pragma once

#include <optional>

#include "finegrad/trace/recorder.h"
#include "native/call/graph.h"

namespace finegrad::python {

// None, a number or a string.
inline bool is_plain_value(PyObject* object) {
  return object == Py_None || PyLong_Check(object) || PyFloat_Check(object) ||
         PyUnicode_Check(object);
}

bool has_hooks(nb::handle real);

struct Capture {
  // A tensor as Python holds it, and what it was on the tape.
  struct Taken {
    nb::object object;
    Tensor value;
  };

  // Starts the listing, if one is wanted. The call must be the thread's current one.
  void begin(State& state);
  // Leaves the tensors in `result` without a history, unless a part of that is PyTorch's.
  void take(State& state, nb::handle result);
  // Once they are torch tensors.
  void finish(std::shared_ptr<Watches> saved_memory);
  // Whether it did, and the call has finished.
  bool is_taken() const { return watches != nullptr; }

  bool wants_listing = false;
  bool has_device = false;  // then nothing is taken
  std::optional<Recorder> listing;
  std::vector<Taken> results;
  std::vector<Taken> imports;
  std::shared_ptr<Watches> watches;
};

}  // namespace finegrad::python
