// `finegrad.Saved`: the checks and the structures around the backward of one forward pass.
#pragma once

#include "native/split/tape.h"

namespace finegrad::python {

// The module `finegrad._split.values`, which deals with all but flat calls.
nb::handle split_values();

// The fields of a `finegrad._split.names.Found`, which must outlive this.
struct NamedWeights {
  explicit NamedWeights(nb::handle found);
  // Whether it is of these weights, and they are still where their names say.
  bool describes(const nb::list& weights) const;

  nb::handle tensors, names, links, order;
};

struct SavedCall {
  // Notes what the weights hold now.
  void set_weights(const NamedWeights& weights);
  // The arguments' gradients in their structure, and the weights' by name.
  nb::tuple run(Pass pass, const nb::tuple& grad_out);
  nb::object tensors() const;

  // Unless it is spent, it has either of these. The second is a `finegrad._split.graph.Graph`.
  std::unique_ptr<Tape> tape;
  nb::object graph;
  // A tape has a stage too, but a graph has none, and neither is here while a pass runs, when
  // another thread may call.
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
