// Binds the runner, which the Python package keeps for each decorated function.
#include "native/replay/replay.h"

#include "native/replay/lazy_recording.h"
#include "native/replay/runner.h"

namespace finegrad::python {
namespace {

// A guard pins classes, and a class holds its decorated methods, so runners take part in cycles.
int traverse_runner(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  return nb::inst_ready(self) ? nb::inst_ptr<Runner>(self)->traverse(visit, arg) : 0;
}

int clear_runner(PyObject* self) {
  if (nb::inst_ready(self)) nb::inst_ptr<Runner>(self)->clear();
  return 0;
}

Runner::Replay to_replay(nb::handle option) {
  if (option.is_none()) return Runner::Replay::IfSafe;
  return nb::bool_(option) ? Runner::Replay::Always : Runner::Replay::Never;
}

}  // namespace

void bind_replay(nb::module_& module) {
  load_ambient();
  load_known();
  load_recompiler(module);
  static const PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(traverse_runner)},
                                      {Py_tp_clear, reinterpret_cast<void*>(clear_runner)},
                                      {0, nullptr}};
  using nb::arg;
  nb::class_<Runner>(module, "Runner", nb::type_slots(slots))
      .def(
          "__init__", [](Runner* self, nb::handle replay) { new (self) Runner(to_replay(replay)); },
          arg("replay").none())
      .def("call", [](Runner& runner, nb::handle function, const nb::tuple& args,
                      const nb::dict& kwargs) { return runner.call({function, args, kwargs}); })
      .def("runs_natively",
           [](const Runner&, const nb::tuple& args, const nb::dict& kwargs) {
             return Call::current() == nullptr && !obstacle(args, kwargs);
           })
      .def("sibling", &Runner::sibling)
      .def("report", &Runner::report)
      .def("describe", [](const Runner& runner) { return nb::str(runner.describe().c_str()); })
      .def(
          "set_passes",
          [](Runner& runner, bool regroup, bool rename, bool fuse, bool batch, bool lay_out) {
            runner.set_passes({regroup, rename, fuse, batch, lay_out});
          },
          arg("regroup") = true, arg("rename") = true, arg("fuse") = true, arg("batch") = true,
          arg("lay_out") = true);
}

}  // namespace finegrad::python
