// `finegrad.Saved`: the checks and the structures around the backward of one forward pass.
#pragma once

#include "native/split/tape.h"

namespace finegrad::python {

// The module `finegrad._split_values`, which deals with all but flat calls.
nb::handle split_values();

struct SavedCall {
  // Notes what the weights hold now. `found` is their `_split_names.Found`.
  void set_weights(nb::handle found);
  // The arguments' gradients in their structure, and the weights' by name.
  nb::tuple run(Pass pass, const nb::tuple& grad_out);
  nb::object tensors() const;

  // Unless it is spent, it has either of these. The second is a `finegrad._split_graph.Graph`.
  std::unique_ptr<Tape> tape;
  nb::object graph;
  SplitStage stage = SplitStage::Fresh;

  nb::object arguments, outputs;  // their structures, or None
  nb::object kinds;               // of the outputs

 private:
  void require_same_weights(Pass pass) const;
  nb::object seeds_for(Pass pass, const nb::tuple& grad_out) const;
  nb::dict by_name(nb::handle gradients, nb::handle weights, bool runs_hooks) const;

  nb::object weights_, names_, order_;
  std::vector<uint64_t> stamps_;
};

}  // namespace finegrad::python
