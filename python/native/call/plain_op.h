// One plain fallback without its tensors: how to run it, in a plan too, and how to differentiate
// it.
#pragma once

#include <map>
#include <memory>

#include "native/call/host_routine.h"
#include "native/call/plain_fallback.h"

namespace finegrad::python {

inline bool is_tensor_list(PyObject* value) {
  return (PyList_CheckExact(value) || PyTuple_CheckExact(value)) && Py_SIZE(value) > 0 &&
         is_tensor(items_of(value)[0]);
}

// The tensors of a result: its items, or itself.
inline std::span<PyObject* const> tensors_in(PyObject* const& result) {
  return is_list_or_tuple(result) ? items_of(result) : std::span(&result, 1);
}

class PlainOp final : public HostRoutine, public std::enable_shared_from_this<PlainOp> {
 public:
  PlainOp(const PlainCall& call, std::string name, Manner manner);

  // Whether it serves a call of the same kind.
  bool has_constants_of(const Arguments& arguments) const;
  // PyTorch's result for these torch tensors. An op in place writes to a copy.
  nb::object call(const nb::list& tensors) const;
  // `graph` is the tensors given to `call` and its result, or null to compute those again.
  std::shared_ptr<Function> derivative(std::span<const Tensor> inputs, nb::object graph) const;

  std::string_view name() const override { return name_; }
  bool has_effects() const override { return manner_.is_random; }
  bool in_place() const { return manner_.in_place; }
  nb::object operation(size_t inputs, size_t outputs) const override;
  void run(std::span<const Array> outputs, std::span<const Array> inputs) const override;

 private:
  class Derivative;
  class Gradient;

  // The arguments, with `tensors` in their places.
  nb::tuple fill(const nb::list& tensors) const;

  Held function_, keywords_;
  Held constants_;  // one for each argument; None in the place of tensors
  std::vector<int>
      tensor_counts_;  // for each: 0 for a constant, -1 for a tensor, or a list's length
  std::string name_;
  Manner manner_;
  mutable bool gives_sequence_ = false;  // as its last call did
  // By which outputs have a seed, which inputs are asked for, and which of those are reached.
  mutable std::map<std::vector<bool>, std::weak_ptr<const Routine>> gradients_;
};

}  // namespace finegrad::python
