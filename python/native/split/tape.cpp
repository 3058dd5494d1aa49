#include "native/split/tape.h"

#include <unordered_set>

#include "finegrad/autograd/history.h"
#include "finegrad/ops/create.h"
#include "native/call/state.h"

namespace finegrad::python {
namespace {

Tensor borrowed(nb::handle real) {
  const std::optional<Memory> memory = memory_of(real.ptr());
  if (!memory) fail<TypeError>("split: expected a dense gradient on the CPU");
  return borrow(memory->data, memory->layout, memory->dtype,
                std::make_unique<Loan>(nb::borrow(real)));
}

}  // namespace

// An object that is there twice was first with its history.
CapturedValues::CapturedValues(const Capture& capture) {
  for (const auto* list : {&capture.results, &capture.imports}) {
    for (const Capture::Taken& taken : *list) values_.emplace(taken.object.ptr(), &taken.value);
  }
}

Tensors CapturedValues::of(nb::handle list) const {
  Tensors tensors;
  for (PyObject* object : items_of(list.ptr())) {
    const auto found = values_.find(object);
    tensors.push_back(found == values_.end() ? Tensor() : *found->second);
  }
  return tensors;
}

const char* name_of(Pass pass) {
  return pass == Pass::Both    ? "backward"
         : pass == Pass::Input ? "backward_input"
                               : "backward_weight";
}

Tape::Tape(const Capture& capture, nb::handle outputs, nb::handle arguments)
    : watches_(capture.watches), input_count_(nb::len(arguments)) {
  const CapturedValues values(capture);
  const Tensors results = values.of(outputs);
  std::vector<Ref<Node>> leaves;
  std::unordered_set<const Storage*> is_argument;
  for (const Tensor& argument : values.of(arguments)) {
    leaves.push_back(argument.defined() ? argument.root().node : Ref<Node>());
    if (argument.defined()) is_argument.insert(&argument.storage());
  }
  const History history(results);
  std::vector<Ref<Storage>> state;
  for (const auto& [real, value] : capture.imports) {
    if (is_argument.contains(&value.storage())) continue;
    state.emplace_back(&value.storage());
    if (history.find(value.root().node.get()) < 0) continue;
    leaves.push_back(value.root().node);
    weights.append(real);
  }
  is_fine_grained = finegrad::is_fine_grained(history);
  may_run_python_ = std::ranges::any_of(history.entries(), [](const History::Entry& entry) {
    return entry.has_extras && (entry.order != 0 || entry.node->extras->hooks);
  });
  tape_.emplace(results, std::move(leaves), input_count_, std::move(state));
}

nb::tuple Tape::run(Pass pass, nb::handle seeds) {
  std::optional<TorchGradMode> no_graph;
  std::optional<Call> call;
  if (may_run_python_) {
    no_graph.emplace(false);
    call.emplace();
  }
  Tensors given;
  for (PyObject* seed : items_of(seeds.ptr()))
    given.push_back(seed == Py_None ? Tensor() : borrowed(seed));
  const Tensors gradients = pass == Pass::Both    ? tape_->backward(given)
                            : pass == Pass::Input ? tape_->backward_input(given)
                                                  : tape_->backward_weight();
  std::erase_if(*watches_, [](const Watch& watch) { return watch.storage->readers == nullptr; });
  nb::list found[2];
  for (size_t i = 0; i < gradients.size(); ++i) {
    found[i < input_count_ ? 0 : 1].append(gradients[i].defined() ? export_tensor(gradients[i])
                                                                  : nb::none());
  }
  if (call) call->finish(nb::none());
  return nb::make_tuple(found[0], found[1]);
}

void Tape::require_unchanged(Pass pass) const {
  for (const Watch& watch : *watches_) {
    if (watch.storage->readers == nullptr || version_of(watch.alias) == watch.version) continue;
    fail(name_of(pass), ": a tensor of shape ", nb::repr(nb::getattr(watch.alias, "shape")).c_str(),
         " that forward used or returned has been changed in place since, and its gradient ",
         "needs the old values. Change a clone of it.");
  }
}

nb::list Tape::tensors() const {
  nb::list found;
  for (const SavedTensor& tensor : tape_->tensors()) {
    found.append(nb::make_tuple(tensor.name.c_str(), tuple_of(tensor.shape),
                                nb::steal(to_python(tensor.dtype)), tensor.nbytes));
  }
  return found;
}

}  // namespace finegrad::python
