// What a call gave, with holes for its tensors, so that a replay can build the same again.
#pragma once

#include <array>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "finegrad/tape/tensor.h"
#include "native/replay/state_guard.h"

namespace finegrad::python {

class ResultTemplate {
 public:
  // The object for each part. `outputs` holds the tensors that fill the holes.
  std::vector<nb::object> build(const Bindings& bindings, const nb::tuple& outputs) const;
  // The native object for an output, of the dtype that the body saw.
  nb::object wrap_output(size_t index, Tensor value) const;
  // An empty tensor of that dtype, or None if it is the output's own.
  nb::object model_of(size_t index) const;

  // Whether it builds the same from the same bindings and outputs.
  bool is_like(const ResultTemplate& other) const;
  // For the cycle collector.
  int traverse(visitproc visit, void* arg) const;

 private:
  friend class TemplateMaker;

  struct Part {
    enum class Kind : uint8_t {
      Constant,
      Binding,
      Output,
      Int,
      Float,
      Tuple,
      List,
      Dict,
      Instance
    };
    Kind kind;
    nb::object object = {};             // the constant, or the type of what is built
    size_t index = 0;                   // of the binding, the output or the number
    std::vector<size_t> children = {};  // earlier parts; keys and values take turns
  };

  static nb::object build_container(const Part& part, const std::vector<nb::object>& built);

  std::vector<Part> parts_;
  // Lazy numbers travel in two outputs, if there are any: a vector of ints and one of floats.
  std::array<std::optional<size_t>, 2> number_outputs_;
  std::unordered_map<size_t, nb::object> models_;  // of the outputs that are encodings
};

// An object from outside the call stays that object. One that the call made is made again.
class TemplateMaker {
 public:
  TemplateMaker(const StateGuard& guard, const Bindings& bindings);

  // Allows results of other dtypes, for a caller that uses `wrap_output`.
  void take_encoded() { takes_encoded_ = true; }

  // The number of the part that stands for `object`. Meaningless once there is a refusal.
  size_t add(nb::handle object, int depth = 0);
  bool holds_tensor(size_t part) const;

  const Reason& refusal() const { return refusal_; }
  // After the last `add`, and while the call is still being traced.
  std::span<const Tensor> outputs();
  ResultTemplate finish() && { return std::move(template_); }

 private:
  using Part = ResultTemplate::Part;

  Part describe(nb::handle object, int depth);
  Part refuse(const std::string& what);

  const Bindings& bindings_;
  std::unordered_map<PyObject*, size_t> binding_numbers_;
  std::unordered_set<PyObject*> pinned_;
  std::unordered_map<PyObject*, size_t> part_numbers_;
  ResultTemplate template_;
  std::vector<Tensor> outputs_;
  std::array<std::vector<Tensor>, 2> numbers_;
  Reason refusal_;
  bool takes_encoded_ = false;
};

}  // namespace finegrad::python
