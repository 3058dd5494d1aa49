// The short way for most fallbacks: a pure function of tensors and constants that gives new
// tensors.
//
// The first call of each kind goes the long way, which finds out whether it is that plain. Later
// ones run without any Python of finegrad's, and keep PyTorch's graph for their backward.
#pragma once

#include <optional>

#include "finegrad/ops/function.h"
#include "native/call/pytorch.h"

namespace finegrad::python {

struct Manner {
  bool is_random;
  bool in_place;  // its result is its first argument, which it writes
};

// A call's tensors, and a hash of all that decides what kind of result it gives.
struct PlainCall {
  PyObject* function;
  const Arguments& arguments;
  Tensors inputs = {};
  uint64_t kind = 0;

  // Nothing unless each argument is a tensor that finegrad holds, a list of such, or a constant.
  static std::optional<PlainCall> of(PyObject* function, const Arguments& arguments);

  // Null, with nothing changed, unless calls of its kind are known to be plain.
  nb::object run();
  void learn(nb::handle name, Manner manner) const;
};

// From fallback.cpp.
void count_fallback(nb::handle name);
// The backward of a `finegrad._call.fallback.Operation` that has run.
Tensors differentiate_operation(const nb::object& operation, const FunctionContext& context);
// The operands as a fallback's node keeps them. PyTorch's own rule may not need one, so the caller
// may change any but a parameter.
Tensors kept_operands(std::span<const Tensor> inputs);
// A dense copy that no trace has seen.
Tensor copy_of(const Memory& memory);
// Torch tensors on the inputs' memory, which require a gradient where the tape would record one.
nb::list export_inputs(std::span<const Tensor> inputs);
nb::list export_arrays(std::span<const Array> arrays);

// Runs a routine's work with the GIL. An exception abandons the replay, and the body then meets the
// same error or value itself.
void run_in_plan(const std::function<void()>& work);

// A Python object whose owner may die without the GIL.
class Held {
 public:
  explicit Held(nb::object object = {}) : object_(std::move(object)) {}
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;
  ~Held() {
    if (!object_) return;
    const nb::gil_scoped_acquire gil;
    object_.reset();
  }

  const nb::object& get() const { return object_; }

 private:
  nb::object object_;
};

}  // namespace finegrad::python
