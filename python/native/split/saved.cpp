#include "native/split/saved.h"

#include "native/track/track.h"

namespace finegrad::python {
namespace {

uint64_t stamp_of(nb::handle weight) {
  const auto version = nb::cast<int64_t>(nb::getattr(weight, FINEGRAD_NAME("_version")));
  const std::optional<Memory> memory = memory_of(weight.ptr());
  return memory ? finegrad::stamp_of(memory->array(), version) : version;
}

}  // namespace

nb::handle split_values() {
  static const nb::handle module = nb::module_::import_("finegrad._split.values").release();
  return module;
}

NamedWeights::NamedWeights(nb::handle found) {
  const std::span<PyObject* const> fields = items_of(found.ptr());
  std::tie(tensors, names, links, order) = std::tuple(fields[0], fields[1], fields[2], fields[3]);
}

bool NamedWeights::describes(const nb::list& weights) const {
  if (links.is_none() || !std::ranges::equal(items_of(tensors.ptr()), items_of(weights.ptr())))
    return false;
  // A link says that `container[key] is value`.
  return std::ranges::all_of(items_of(links.ptr()), [](PyObject* link) {
    const std::span<PyObject* const> parts = items_of(link);
    const nb::object value = nb::steal(PyObject_GetItem(parts[0], parts[1]));
    if (!value) PyErr_Clear();
    return value.is(parts[2]);
  });
}

void SavedCall::set_weights(const NamedWeights& weights) {
  weights_ = nb::borrow(weights.tensors);
  names_ = nb::borrow(weights.names);
  order_ = nb::borrow(weights.order);
  for (const nb::handle weight : weights_) stamps_.push_back(stamp_of(weight));
}

void SavedCall::require_same_weights(Pass pass) const {
  const nb::object weights = weights_;  // another thread may spend this
  for (size_t i = 0; weights && i < stamps_.size(); ++i) {
    if (stamp_of(weights[i]) != stamps_[i])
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

// A tape is taken only if no weight has a hook, but one may have been added since.
nb::dict SavedCall::by_name(nb::handle gradients, nb::handle weights, bool runs_hooks) const {
  nb::dict named;
  for (const nb::handle position : order_) {
    const auto i = nb::cast<size_t>(position);
    nb::object gradient = gradients[i];
    if (gradient.is_none()) continue;
    if (runs_hooks && has_hooks(weights[i]))
      gradient = split_values().attr("after_hooks")(weights[i], gradient);
    named[nb::object(names_[i])] = gradient;
  }
  return named;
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
  const nb::object weights = pass == Pass::Input ? weights_ : std::exchange(weights_, {});
  std::optional<Shown> shown;
  if (own_tape) shown.emplace();
  const nb::object found =
      own_tape ? own_tape->run(pass, seeds) : own_graph.attr(name_of(pass))(seeds);
  shown.reset();
  if (pass == Pass::Input) {
    tape = std::move(own_tape);
    graph = std::move(own_graph);
    stage = SplitStage::Half;
  }

  nb::object of_arguments = found[0];
  if (pass != Pass::Weight && !arguments.is_none())
    of_arguments = split_values().attr("by_argument")(of_arguments, arguments);
  if (pass == Pass::Input) return nb::make_tuple(nb::tuple(of_arguments));
  return nb::make_tuple(nb::tuple(of_arguments), by_name(found[1], weights, own_tape != nullptr));
}

nb::object SavedCall::tensors() const {
  const nb::object rows = tape ? tape->tensors() : graph ? graph.attr("tensors")() : nb::list();
  return split_values().attr("saved_tensors")(rows);
}

}  // namespace finegrad::python
