#include "native/split/saved.h"

namespace finegrad::python {
namespace {

uint64_t stamp_of(nb::handle weight) {
  const auto version = nb::cast<int64_t>(nb::getattr(weight, FINEGRAD_NAME("_version")));
  const std::optional<Memory> memory = memory_of(weight.ptr());
  return memory ? finegrad::stamp_of(memory->array(), version) : version;
}

}  // namespace

nb::handle split_values() {
  static const nb::handle module = nb::module_::import_("finegrad._split_values").release();
  return module;
}

void SavedCall::set_weights(nb::list tensors, nb::object their_names) {
  weights_ = std::move(tensors);
  names_ = std::move(their_names);
  for (const nb::handle weight : weights_) stamps_.push_back(stamp_of(weight));
}

void SavedCall::require_same_weights(Pass pass) const {
  for (size_t i = 0; i < stamps_.size(); ++i) {
    if (stamp_of(weights_[i]) != stamps_[i])
      fail_for_changed_weight(name_of(pass), nb::str(names_[i]).c_str());
  }
}

nb::object SavedCall::seeds_for(Pass pass, const nb::tuple& grad_out) const {
  if (tape && outputs.is_none() && grad_out.size() == 1) {
    const std::optional<Memory> seed = memory_of(grad_out[0].ptr());
    if (seed && tuple_of(seed->layout->sizes).equal(kinds[0][0])) return grad_out;
  }
  return split_values().attr("seeds_for")(name_of(pass), grad_out, outputs, kinds);
}

nb::tuple SavedCall::run(Pass pass, const nb::tuple& grad_out) {
  const SplitStage expected = pass == Pass::Weight ? SplitStage::Half : SplitStage::Fresh;
  expect_stage(name_of(pass), stage, expected);
  require_same_weights(pass);
  if (tape) tape->require_unchanged(pass);
  const nb::object seeds = pass == Pass::Weight ? nb::tuple() : seeds_for(pass, grad_out);

  // Another thread may have come in meanwhile. After an error it stays spent.
  expect_stage(name_of(pass), std::exchange(stage, SplitStage::Spent), expected);
  std::unique_ptr<Tape> own_tape = std::move(tape);
  nb::object own_graph = std::move(graph);
  const nb::object found =
      own_tape ? own_tape->run(pass, seeds) : own_graph.attr(name_of(pass))(seeds);
  if (pass == Pass::Input) {
    tape = std::move(own_tape);
    graph = std::move(own_graph);
    stage = SplitStage::Half;
  }

  nb::object of_arguments = found[0];
  if (pass != Pass::Weight && !arguments.is_none())
    of_arguments = split_values().attr("by_argument")(of_arguments, arguments);
  nb::dict of_weights;
  size_t next = 0;
  for (const nb::handle gradient : found[1]) {
    if (!gradient.is_none()) of_weights[nb::object(names_[next])] = gradient;
    ++next;
  }
  return nb::make_tuple(nb::tuple(of_arguments), of_weights);
}

nb::object SavedCall::tensors() const {
  const nb::object rows = tape ? tape->tensors() : graph ? graph.attr("tensors")() : nb::list();
  return split_values().attr("saved_tensors")(rows);
}

}  // namespace finegrad::python
