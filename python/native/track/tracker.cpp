#include "native/track/tracker.h"

#include "native/call/state.h"

namespace finegrad::python {
namespace {

using track::Id;
using track::Kind;
using track::kNone;
using track::Phase;
using track::Trait;

// A gradient counts as filled with zeros if it is this many times the part that is not.
constexpr int64_t kMostlyZeros = 4;

Tracker* recording = nullptr;
uint64_t trackers_made = 0;

uint64_t nodes_made() { return nb::cast<uint64_t>(FINEGRAD_TRACK_HELPER("nodes_made")()); }

int64_t numel_of(nb::handle tensor) { return int_of(call_method(tensor, FINEGRAD_NAME("numel"))); }

bool contains(const std::vector<Id>& ids, Id id) { return std::ranges::find(ids, id) != ids.end(); }

}  // namespace

Unwatched::Unwatched() : disabled_(pytorch.disable_torch_function()) {
  call_method(disabled_, FINEGRAD_NAME("__enter__"));
}

Unwatched::~Unwatched() {
  const nb::error_scope pending;
  Py_XDECREF(PyObject_CallMethodNoArgs(disabled_.ptr(), FINEGRAD_NAME("__exit__").ptr()));
}

struct Tracker::Operands {
  std::vector<Id> given, reads, writes;
  std::vector<nb::handle> written;
  int64_t first_elements = 0, elements = 0;
  bool has_results = false;
  nb::object device;
};

Tracker::Tracker(int64_t max_events)
    : shared_log(std::make_shared<track::Log>(max_events)),
      storages(log),
      frames(log),
      number(++trackers_made) {}

Tracker* Tracker::current() { return recording; }

void Tracker::start(nb::handle entry, nb::handle discover, nb::handle clock) {
  if (recording != nullptr) {
    fail("track: expected one log to be recorded at a time, but another is; leave its block first");
  }
  if (own_call() != nullptr) {
    fail("track: expected to begin outside any finegrad.jit function; put the call in the block");
  }
  frames.start(entry, discover);
  clock_ = nb::borrow(clock);
  thread().nodes.count = nodes_made();
  idle_since = log.now();
  recording = this;
}

void Tracker::stop() {
  if (recording == this) recording = nullptr;
  log.stop();
  frames.stop();
  clock_ = nb::none();
}

void Tracker::place_in_node(nb::handle node, track::OpEvent& event) {
  event.module = event.line = kNone;
  if (node.type().is(FINEGRAD_TRACK_HELPER("AccumulateGrad"))) {
    event.name = log.intern("AccumulateGrad");
    storages.for_each(nb::getattr(node, FINEGRAD_NAME("variable")), {},
                      [&](const Storages::Entry& leaf, nb::handle) { event.module = leaf.module; });
    return;
  }
  event.node = nodes_.find(nb::cast<uint64_t>(call_method(node, FINEGRAD_NAME("_sequence_nr"))));
  event.name = name_of(node);
  if (pytorch.is_grad_enabled().is(Py_True))
    nodes_.extend(thread().nodes, nodes_made(), event.node);
}

// PyTorch's own kinds of node each have a type, and one name.
track::Text Tracker::name_of(nb::handle node) {
  PyTypeObject* type = Py_TYPE(node.ptr());
  if (const auto known = node_names_.find(type); known != node_names_.end()) return known->second;
  const nb::object name = call_method(node, FINEGRAD_NAME("name"));
  const track::Text text = intern(log, name.attr("removeprefix")("torch::autograd::"));
  if (PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE) == 0 && log.text(text) == type->tp_name) {
    node_names_[type] = text;
  }
  return text;
}

Kind Tracker::place(track::OpEvent& event) {
  const Frames::Context context = frames.look();
  const nb::object node = running_node();
  event.module = context.module;
  event.line = context.line;
  if (!node.is_none() || context.is_seed) event.phase = Phase::Backward;
  if (context.is_seed) return Kind::Gradient;
  if (!node.is_none() && !context.recomputes) {
    place_in_node(node, event);
    return is_packing() || is_unpacking() ? Kind::Activation : Kind::Gradient;
  }
  if (context.in_optimizer && node.is_none() && !pytorch.is_grad_enabled().is(Py_True)) {
    event.phase = Phase::Optimizer;
    return Kind::Parameter;
  }
  if (!is_packing()) event.node = nodes_.claim(thread().nodes, nodes_made());
  return Kind::Activation;
}

void Tracker::scan_arguments(const Operator& op, const Arguments& arguments, Kind older,
                             Operands& operands) {
  const std::span<PyObject* const> values = all_of(arguments);
  for (size_t i = 0; i < values.size(); ++i) {
    const nb::object place = i < arguments.count
                                 ? nb::int_(i)
                                 : nb::borrow(items_of(arguments.keywords)[i - arguments.count]);
    if (Py_IS_TYPE(values[i], as_type(FINEGRAD_TRACK_HELPER("Device")))) {
      if (!operands.device)
        operands.device = FINEGRAD_TRACK_HELPER("off_host")(nb::handle(values[i]));
      if (operands.device.is_none()) operands.device.reset();
    }
    for_each_tensor(values[i], [&](nb::handle tensor) {
      const bool is_read = op.reads(place);
      if (op.writes(place, arguments)) operands.written.push_back(tensor);
      storages.for_each(tensor, {older}, [&](const Storages::Entry& entry, nb::handle part) {
        if (operands.given.empty()) operands.first_elements = numel_of(part);
        operands.given.push_back(entry.id);
        if (entry.device && !operands.device) operands.device = entry.device;
        if (!is_read) return;
        operands.reads.push_back(entry.id);
        operands.elements = std::max(operands.elements, numel_of(part));
      });
    });
  }
}

void Tracker::scan_results(const Operator& op, nb::handle results, Kind kind, Operands& operands) {
  for (const nb::handle tensor : operands.written) {
    storages.for_each(tensor, {}, [&](Storages::Entry& entry, nb::handle part) {
      storages.remeasure(entry, part);
      operands.writes.push_back(entry.id);
      operands.elements = std::max(operands.elements, numel_of(part));
    });
  }
  for_each_tensor(results.ptr(), [&](nb::handle tensor) {
    if (op.trait == Trait::View && operands.has_results) return;
    storages.for_each(tensor, {kind, true}, [&](const Storages::Entry& entry, nb::handle part) {
      operands.has_results = true;
      operands.elements = std::max(operands.elements, numel_of(part));
      if (!contains(operands.given, entry.id)) operands.writes.push_back(entry.id);
    });
  });
}

nb::object Tracker::run(const Operator& op, const Arguments& arguments) {
  track::OpEvent event;
  event.lead = log.now() - idle_since;
  event.name = log.intern(op.name);
  const Kind kind = place(event);
  Operands operands;
  const Kind older = event.phase == Phase::Optimizer ? Kind::Parameter : Kind::Input;
  scan_arguments(op, arguments, older, operands);
  const nb::object clock = clock_;
  nb::object timing;
  if (operands.device) timing = clock.attr("begin")(operands.device, op.trait != Trait::View);

  event.start = log.now();
  nb::object results = call_with(op.kernel, arguments);
  event.end = log.now();

  if (timing) clock.attr("end")(timing);
  scan_results(op, results, kind, operands);
  event.elements = operands.elements;
  event.trait = op.trait;
  if (op.trait == Trait::ZeroFill &&
      (event.module != kNone || operands.elements < kMostlyZeros * operands.first_elements)) {
    event.trait = Trait::Plain;
  }
  // An op such as `unsafe_split` gives an alias without saying so.
  if (operands.has_results && operands.writes.empty()) {
    event.trait = Trait::View;
    operands.reads.clear();
  }
  // A write to a view is followed by a node for the base's new values, and one for the view's.
  if (event.node != 0 && event.module != kNone && !operands.written.empty() &&
      call_method(operands.written[0], FINEGRAD_NAME("_is_view")).is(Py_True)) {
    nodes_.extend(thread().nodes, nodes_made() + 2, event.node);
  }
  if (operands.has_results || !operands.given.empty()) {
    const Id id = log.add_op(event, operands.reads, operands.writes);
    if (timing) clock.attr("assign")(timing, id);
  }
  idle_since = log.now();
  return results;
}

void Tracker::save(nb::handle tensor, bool is_hooked, std::vector<Id>& saves) {
  track::OpEvent event;
  if (const track::Text saver = frames.saver(); saver != 0) {
    // No op of the dispatcher's stands for a custom function or a checkpoint, so this one does.
    const Frames::Context context = frames.look();
    event = {.node = nodes_.fresh(), .name = saver, .module = context.module, .trait = Trait::View};
    if (!running_node().is_none()) event.phase = Phase::Backward;
    event.start = event.end = log.now();
    log.add_op(event, {}, {});
  } else if (const nb::object node = running_node(); !node.is_none() && !frames.look().recomputes) {
    place_in_node(node, event);
  } else {
    event.node = nodes_.newest(thread().nodes, nodes_made());
  }
  storages.for_each(tensor, {}, [&](const Storages::Entry& entry, nb::handle) {
    // Offloading counts one save for each call of the hook, whatever its tensor is made of.
    saves.push_back(log.save(entry.id, event.node, is_hooked || !saves.empty()));
  });
}

}  // namespace finegrad::python
