// The tape that a capture took, and its backward on torch tensors.
#pragma once

#include <unordered_map>

#include "finegrad/split/split_tape.h"
#include "native/call/capture.h"

namespace finegrad::python {

// What torch tensors were in a captured call.
class CapturedValues {
 public:
  explicit CapturedValues(const Capture& capture);
  // Undefined for an object that is not there.
  Tensors of(nb::handle list) const;

 private:
  std::unordered_map<PyObject*, const Tensor*> values_;
};

enum class Pass : uint8_t { Both, Input, Weight };
const char* name_of(Pass pass);

class Tape {
 public:
  // `arguments` are the tensors that were passed. Any other that a gradient can reach is a weight.
  Tape(const Capture& capture, nb::handle outputs, nb::handle arguments);

  // The lists of the arguments' and of the weights' gradients. `seeds` has tensors that finegrad
  // can hold, and None.
  nb::tuple run(Pass pass, nb::handle seeds);
  // Throws if a tensor that it will read has been written.
  void require_unchanged(Pass pass) const;
  nb::list tensors() const;

  nb::list weights;
  bool is_fine_grained = false;

 private:
  std::optional<SplitTape> tape_;
  std::shared_ptr<Watches> watches_;
  size_t input_count_;
  bool may_run_python_ = false;  // in a custom function or a hook
};

}  // namespace finegrad::python
