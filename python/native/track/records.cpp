// A report's records as Python sees them. Each keeps its report alive.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "finegrad/track/report.h"
#include "native/track/tracker.h"

namespace finegrad::python {
namespace {

using track::Report;
using track::SlowLine;
using track::TensorRecord;

nb::object log_type() { return nb::module_::import_("finegrad._track.recording").attr("Log"); }

nb::list accesses_of(const TensorRecord& tensor) {
  const nb::object make = log_type().attr("Access");
  nb::list accesses;
  for (const track::Access& access : tensor.accesses) {
    accesses.append(make(name_of(access.phase), access.op, access.module, name_of(access.mode),
                         access.start, access.end));
  }
  return accesses;
}

nb::list saves_of(const TensorRecord& tensor) {
  const nb::object make = log_type().attr("Save");
  nb::list saves;
  for (const track::SaveRecord& save : tensor.saves) {
    saves.append(make(save.op, save.module, save.time, save.reused));
  }
  return saves;
}

void bind_tensors(nb::module_& module) {
  nb::class_<TensorRecord>(module, "TensorRecord")
      .def_ro("name", &TensorRecord::name)
      .def_prop_ro("shape", [](const TensorRecord& t) { return nb::tuple(nb::cast(t.shape)); })
      .def_ro("dtype", &TensorRecord::dtype)
      .def_ro("device", &TensorRecord::device)
      .def_ro("nbytes", &TensorRecord::nbytes)
      .def_prop_ro("kind", [](const TensorRecord& t) { return name_of(t.kind); })
      .def_ro("module", &TensorRecord::module)
      .def_ro("op", &TensorRecord::op)
      .def_ro("started", &TensorRecord::started)
      .def_ro("finished", &TensorRecord::finished)
      .def_ro("freed", &TensorRecord::freed)
      .def_prop_ro("saved", &TensorRecord::saved)
      .def_prop_ro("saved_by", saves_of)
      .def_prop_ro("accesses", accesses_of)
      .def_prop_ro("idle_ns",
                   [](const TensorRecord& t) {
                     return t.idle ? std::optional(t.idle->length()) : std::nullopt;
                   })
      .def("__repr__", [](const TensorRecord& t) {
        return nb::str("<{} {!r}: {} {}, {} bytes{}>")
            .format(name_of(t.kind), t.name, t.dtype, t.shape, t.nbytes,
                    t.saved() ? ", saved" : "");
      });
}

void bind_slow_lines(nb::module_& module) {
  nb::class_<SlowLine>(module, "SlowLine")
      .def_prop_ro("file", [](const SlowLine& slow) { return slow.line.file; })
      .def_prop_ro("line", [](const SlowLine& slow) { return slow.line.number; })
      .def_ro("code", &SlowLine::code)
      .def_ro("tiny_ops", &SlowLine::tiny_ops)
      .def_ro("scalar_reads", &SlowLine::scalar_reads)
      .def_ro("zero_fills", &SlowLine::zero_fills)
      .def_ro("share", &SlowLine::share)
      .def_ro("function", &SlowLine::function)
      .def_prop_ro("advice", &SlowLine::advice)
      .def("__repr__", [](const SlowLine& slow) {
        return nb::str("<{}:{}: {}, {:.0%} of the step>")
            .format(slow.line.file, slow.line.number, slow.finding(), slow.share);
      });
}

}  // namespace

void bind_records(nb::module_& module) {
  bind_tensors(module);
  bind_slow_lines(module);
  nb::class_<Report>(module, "TrackReport")
      .def_ro("tensors", &Report::tensors)
      .def_ro("slow_lines", &Report::slow_lines)
      .def_ro("truncated", &Report::truncated)
      .def_ro("events", &Report::events)
      .def_prop_ro("steps", [](const Report& report) { return report.step_ends.size(); })
      .def_prop_ro("peak_bytes", [](const Report& report) { return report.peak.total(); })
      .def_prop_ro("module_times", [](const Report& report) {
        nb::dict times;
        for (const track::ModuleTime& each : report.modules) {
          times[nb::cast(each.path)] = nb::make_tuple(each.forward, each.backward);
        }
        return times;
      });
}

}  // namespace finegrad::python
