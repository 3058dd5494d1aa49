// Binds the tracker, and the function through which PyTorch's dispatcher reaches it.
#include "native/track/track.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "finegrad/track/report.h"
#include "native/call/state.h"
#include "native/track/tracker.h"

namespace finegrad::python {

constinit int bystanders = 0;

namespace {

struct Dismissal {
  nb::object state;
  nb::object tracker = {};  // if it observes the call
  Observer* outer = nullptr;
};

// By call. Never destroyed, since a daemon thread may be in one.
auto& dismissed = *new std::unordered_map<const void*, Dismissal>;

// Lets an op pass the tracker's dispatch key, and with it the ops that its kernel calls.
class BelowTracker {
 public:
  BelowTracker() { FINEGRAD_TRACK_HELPER("set_watching")(false); }
  BelowTracker(const BelowTracker&) = delete;
  BelowTracker& operator=(const BelowTracker&) = delete;
  ~BelowTracker() {
    const nb::error_scope pending;
    Py_XDECREF(PyObject_CallOneArg(FINEGRAD_TRACK_HELPER("set_watching").ptr(), Py_True));
  }
};

// Takes an op of PyTorch's or its name, and then its arguments.
PyObject* watch_op(PyObject* /*module*/, PyObject* const* values, Py_ssize_t count,
                   PyObject* keywords) {
  return guarded([&] {
    const Arguments arguments = without_first(vector_arguments(values, count, keywords));
    const Unwatched unwatched;
    const BelowTracker below;
    const Operator& op = Operator::of(values[0]);
    Tracker* tracker = Tracker::current();
    if (tracker == nullptr || !tracker->log.is_recording() ||
        is_true(FINEGRAD_TRACK_HELPER("is_compiling")())) {
      return call_with(op.kernel, arguments);
    }
    // The op releases the GIL, and the block may end meanwhile.
    const nb::object alive = nb::find(*tracker);
    return tracker->run(op, arguments);
  });
}

template <class F>
void for_each_storage(Tracker& tracker, nb::handle tensor, const F& f) {
  const Shut shut;
  const Unwatched unwatched;
  tracker.storages.for_each(unwrapped(tensor.ptr()), {}, f);
}

void add_parameter(Tracker& tracker, nb::handle tensor, std::string_view path,
                   std::string_view part) {
  for_each_storage(tracker, tensor, [&](Storages::Entry& entry, nb::handle held) {
    tracker.log.set_parameter(entry.id, path, part);
    if (part == "grad") tracker.storages.reshape(entry, held);
    if (entry.module == track::kNone) entry.module = tracker.log.intern(track::parent_of(path));
  });
}

bool set_name(Tracker& tracker, nb::handle tensor, std::string_view name) {
  if (const Tensor* native = is_native(tensor.ptr()) ? tensor_of(tensor.ptr()) : nullptr) {
    tracker.log.set_name(tracker.calls.id_of(native->view()), name);
    return true;
  }
  bool is_named = false;
  for_each_storage(tracker, tensor, [&](const Storages::Entry& entry, nb::handle) {
    tracker.log.set_name(entry.id, name);
    is_named |= entry.id != track::kNone;
  });
  return is_named;
}

}  // namespace

bool is_bystander(nb::handle hooks) {
  return bystanders != 0 && is_true(FINEGRAD_TRACK_HELPER("is_bystander")(hooks));
}

void dismiss_bystanders(const void* call) {
  Tracker* tracker = Tracker::current();
  const bool observes = tracker != nullptr && FINEGRAD_TRACK_HELPER("is_watching")().is(Py_True);
  if (observes) tracker->calls.enter();
  Dismissal dismissal{FINEGRAD_TRACK_HELPER("step_aside")()};
  if (observes) {
    dismissal.tracker = nb::find(*tracker);
    dismissal.outer = std::exchange(observer, &tracker->calls);
  }
  dismissed[call] = std::move(dismissal);
  ++bystanders;
}

void recall_bystanders(const void* call) noexcept {
  const auto state = dismissed.extract(call);
  if (state.empty()) return;
  --bystanders;
  const nb::error_scope pending;
  const Dismissal& dismissal = state.mapped();
  if (dismissal.tracker) {
    nb::inst_ptr<Tracker>(dismissal.tracker)->calls.settle();
    observer = dismissal.outer;
  }
  if (!nb::steal(guarded([&] { return FINEGRAD_TRACK_HELPER("come_back")(dismissal.state); }))) {
    PyErr_WriteUnraisable(nullptr);
  }
}

void note_export(nb::handle tensor, const View& view) {
  Tracker* tracker = Tracker::current();
  if (tracker == nullptr || observer != &tracker->calls) return;
  const track::Id id = tracker->calls.id_of(view);
  const Quiet quiet;
  tracker->storages.alias(tensor, id);
}

void bind_track(nb::module_& module) {
  static PyMethodDef watch = {"watch_op",
                              reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(watch_op)),
                              METH_FASTCALL | METH_KEYWORDS, nullptr};
  module.attr("watch_op") = own(PyCFunction_New(&watch, nullptr));
  module.attr("MAX_EVENTS") = track::kMaxEvents;
  module.def("count_bystanders", [](int change) { bystanders += change; });
  bind_saves(module);
  bind_records(module);
  using nb::arg;
  nb::class_<Tracker>(module, "Tracker")
      .def(nb::init<int64_t>(), arg("max_events"))
      .def("start", &Tracker::start, arg("entry").none(), arg("discover").none(), arg("clock"))
      .def("stop",
           [](Tracker& tracker) {
             tracker.stop();
             tracker.storages.leave_owners();
           })
      .def("now", [](const Tracker& tracker) { return tracker.log.now(); })
      .def("warning", [](const Tracker& tracker) { return tracker.log.warning(); })
      .def("report", [](const Tracker& tracker) { return track::analyse(tracker.log); })
      .def("add_module",
           [](Tracker& tracker, nb::handle added, std::string_view path) {
             tracker.frames.paths.add(added, tracker.log.intern(path));
           })
      .def("add_parameter", add_parameter)
      .def("set_name", set_name)
      .def("set_device_times", [](Tracker& tracker, track::Id op, int64_t start,
                                  int64_t end) { tracker.log.set_device_times(op, start, end); })
      .def("add_training_line",
           [](Tracker& tracker) { tracker.log.add_training_line(tracker.frames.look().line); })
      .def("end_step", [](Tracker& tracker) { tracker.log.end_step(); });
}

}  // namespace finegrad::python
