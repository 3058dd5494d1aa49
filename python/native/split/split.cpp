// A forward pass whose tape stays with finegrad, and that tape's backward on torch tensors.
#include "native/split/split.h"

#include <nanobind/stl/string.h>

#include <unordered_map>
#include <unordered_set>

#include "finegrad/autograd/history.h"
#include "finegrad/ops/create.h"
#include "finegrad/split/programs.h"
#include "finegrad/split/split_tape.h"
#include "native/call/capture.h"
#include "native/call/state.h"
#include "native/replay/runner.h"

namespace finegrad::python {
namespace {

using Values = std::unordered_map<PyObject*, const Tensor*>;

// By the identity of the torch tensor. An object that is there twice was first with its history.
Values values_of(const Capture& capture) {
  Values values;
  for (const auto* list : {&capture.results, &capture.imports}) {
    for (const Capture::Taken& taken : *list)
      values.emplace(taken.object.ptr(), &taken.value);
  }
  return values;
}

// Undefined for what is not there.
Tensors look_up(const Values& values, const nb::list& objects) {
  Tensors tensors;
  for (const nb::handle object : objects) {
    const auto found = values.find(object.ptr());
    tensors.push_back(found == values.end() ? Tensor() : *found->second);
  }
  return tensors;
}

Tensor borrowed(nb::handle real) {
  const std::optional<Memory> memory = memory_of(real.ptr());
  if (!memory) fail<TypeError>("split: expected a dense gradient on the CPU");
  return borrow(memory->data, memory->layout, memory->dtype,
                std::make_unique<Loan>(nb::borrow(real)));
}

class Tape {
 public:
  // `arguments` are the tensors that were passed. Any other that a gradient can reach is a weight.
  Tape(const Capture& capture, const nb::list& outputs, const nb::list& arguments)
      : watches_(capture.watches), input_count_(arguments.size()) {
    const Values values = values_of(capture);
    const Tensors results = look_up(values, outputs);
    std::vector<Ref<Node>> leaves;
    std::unordered_set<const Storage*> is_argument;
    for (const Tensor& argument : look_up(values, arguments)) {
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
    is_fine = is_fine_grained(history);
    tape_.emplace(results, std::move(leaves), input_count_, std::move(state));
  }

  nb::tuple backward(const nb::list& seeds) {
    return run(seeds, [&](const Tensors& given) { return tape_->backward(given); });
  }
  nb::tuple backward_input(const nb::list& seeds) {
    return run(seeds, [&](const Tensors& given) { return tape_->backward_input(given); });
  }
  nb::tuple backward_weight() {
    return run(nb::list(), [&](const Tensors&) { return tape_->backward_weight(); });
  }

  nb::list tensors() const {
    nb::list found;
    for (const SavedTensor& tensor : tape_->tensors()) {
      found.append(nb::make_tuple(tensor.name, tuple_of(tensor.shape),
                                  nb::steal(to_python(tensor.dtype)), tensor.nbytes));
    }
    return found;
  }

  nb::list weights;
  bool is_fine = false;

  void require_unchanged(const char* pass) const {
    for (const Watch& watch : *watches_) {
      if (watch.storage->readers == nullptr || version_of(watch.alias) == watch.version) continue;
      fail(pass, ": a tensor of shape ", nb::repr(nb::getattr(watch.alias, "shape")).c_str(),
           " that forward used or returned has been changed in place since, and its gradient ",
           "needs the old values. Change a clone of it.");
    }
  }

 private:
  // The gradients of the arguments, and those of the weights.
  template <class F>
  nb::tuple run(const nb::list& seeds, const F& sweep) {
    const TorchGradMode no_graph(false);
    Call call;  // for the Python of custom functions and hooks
    Tensors given;
    for (const nb::handle seed : seeds) given.push_back(seed.is_none() ? Tensor() : borrowed(seed));
    const Tensors gradients = sweep(given);
    std::erase_if(*watches_, [](const Watch& watch) { return watch.storage->readers == nullptr; });
    nb::list found[2];
    for (size_t i = 0; i < gradients.size(); ++i) {
      found[i < input_count_ ? 0 : 1].append(gradients[i].defined() ? export_tensor(gradients[i])
                                                                    : nb::none());
    }
    call.finish(nb::none());
    return nb::make_tuple(found[0], found[1]);
  }

  std::optional<SplitTape> tape_;
  std::shared_ptr<Watches> watches_;
  size_t input_count_;
};

nb::object call_into(Capture& capture, Runner& runner, nb::handle function, const nb::tuple& args,
                     const nb::dict& kwargs) {
  struct StopListing {
    Capture& capture;
    ~StopListing() {
      if (capture.listing) capture.listing->stop();
    }
  } const stop{capture};
  const TorchGradMode recording(true);
  return runner.call({function, args, kwargs}, &capture);
}

// `names` has one for each of `sources`, of which the first `input_count` are the arguments.
Programs programs_of(Capture& capture, const nb::list& outputs, const nb::list& sources,
                     const nb::list& names, size_t input_count) {
  const Values values = values_of(capture);
  const Tensors tensors = look_up(values, sources);
  std::vector<Programs::Source> named;
  size_t used_inputs = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].defined()) continue;
    named.push_back({nb::cast<std::string>(names[i]), tensors[i]});
    if (i < input_count) ++used_inputs;
  }
  return {capture.listing.value(), named, used_inputs, look_up(values, outputs)};
}

nb::list stamps_of(const nb::list& weights) {
  nb::list stamps;
  for (const nb::handle weight : weights) {
    const std::optional<Memory> memory = memory_of(weight.ptr());
    const int64_t version = version_of(weight);
    stamps.append(memory ? stamp_of(memory->array(), version) : version);
  }
  return stamps;
}

}  // namespace

void bind_split(nb::module_& module) {
  module.def("stamps_of", stamps_of);
  nb::class_<Programs>(module, "Programs").def("__str__", &Programs::text);
  nb::class_<Capture>(module, "Capture")
      .def("__init__",
           [](Capture* self, bool listed) { (new (self) Capture)->wants_listing = listed; })
      .def("call", call_into)
      .def_prop_ro("is_taken", &Capture::is_taken)
      .def("used",
           [](const Capture& self) {
             nb::list reals;
             for (const Capture::Taken& taken : self.imports) reals.append(taken.object);
             return reals;
           })
      .def("programs", programs_of);
  nb::class_<Tape>(module, "Tape")
      .def(nb::init<const Capture&, const nb::list&, const nb::list&>())
      .def_ro("weights", &Tape::weights)
      .def_ro("is_fine_grained", &Tape::is_fine)
      .def("backward", &Tape::backward)
      .def("backward_input", &Tape::backward_input)
      .def("backward_weight", &Tape::backward_weight)
      .def("require_unchanged", &Tape::require_unchanged)
      .def("tensors", &Tape::tensors);
}

}  // namespace finegrad::python
